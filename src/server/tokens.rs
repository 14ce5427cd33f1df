//! Bootstrap tokens: creating them, and deleting them when they are used or expired.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use log::{debug, warn};
use serde_json::{Value, json};

use super::agenda::Agenda;
use super::{Server, binding};
use crate::base::sync::repeat;
use crate::base::time::{Deadline, rfc3339};
use crate::identity::Machine;
use crate::kube::{Api, JSON};
use crate::protocol::IdentityKey;
use crate::protocol::{Refusal, Token, TokenId};

const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";
const REHEARSE: &str = "/api/v1/namespaces/kube-system/secrets?dryRun=All";
const THREADS: usize = 3;
const ID_ATTEMPTS: usize = 3;
const DELETE_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// About an hour. The token has expired by then, so what is left is only litter.
const DELETE_ATTEMPTS: u16 = 720;

/// The tokens that this replica has yet to delete.
#[derive(Default)]
pub struct Tokens(Agenda<TokenId, Outstanding>);

#[derive(Clone, Copy, Default)]
struct Outstanding {
    /// Known only to the replica that issued it.
    holder: Option<IdentityKey>,
    failed_deletes: u16,
}

impl Tokens {
    pub fn is_outstanding(&self, id: TokenId) -> bool {
        self.0.get(&id).is_some()
    }

    pub fn holder(&self, id: TokenId) -> Option<IdentityKey> {
        self.0.get(&id)?.holder
    }

    pub fn delete_after(&self, id: TokenId, wait: Duration) {
        self.0.schedule(id, Outstanding::default(), wait);
    }
}

pub fn issue(server: &Server, machine: &Machine, deadline: Deadline) -> Result<Token, Refusal> {
    let groups = groups(server, machine)?;
    Ok(create(server, machine, groups.as_deref(), deadline).context("cannot create the token")?)
}

/// Has the API server judge the machine's token, and stores nothing.
pub fn rehearse(server: &Server, machine: &Machine, deadline: Deadline) -> Result<(), Refusal> {
    Ok(check_can_create(&server.api.get(), groups(server, machine)?.as_deref(), deadline)?)
}

pub fn check_can_create(api: &Api, groups: Option<&str>, deadline: Deadline) -> Result<()> {
    let secret = secret(&Token::generate()?, groups, Duration::ZERO);
    api.send("POST", REHEARSE, JSON, &secret, deadline)?.success().map(drop).context("cannot create tokens")
}

/// A policy takes a moment to come into force after it is stored.
pub fn check_confined_to_tokens(api: &Api, deadline: Deadline) -> Result<()> {
    let other = json!({"metadata": {"name": "node-authorizer-policy-check"}});
    if api.send("POST", REHEARSE, JSON, &other, deadline)?.status != 403 {
        bail!("the policy node-authorizer-tokens is not in force yet");
    }
    Ok(())
}

fn groups(server: &Server, machine: &Machine) -> Result<Option<String>, Refusal> {
    server.config.features.bind_node_name.then(|| binding::groups_for(machine.name())).transpose()
}

fn create(server: &Server, machine: &Machine, groups: Option<&str>, deadline: Deadline) -> Result<Token> {
    let ttl = server.config.token_ttl;
    for _ in 0..ID_ATTEMPTS {
        let token = Token::generate()?;
        let outcome = server.api.get().send("POST", SECRETS, JSON, &secret(&token, groups, ttl), deadline);
        // With no answer or a 5xx it may exist all the same. So may it with a 409, if the first
        // answer was lost; and where another replica drew the same id, its token is older than ours.
        if outcome.as_ref().map_or(true, |reply| reply.is_success() || reply.status == 409 || reply.status >= 500) {
            server.tokens.0.schedule_if_absent(
                token.id,
                Outstanding { holder: Some(machine.identity().key()), failed_deletes: 0 },
                ttl,
            );
        }
        let reply = outcome?;
        if reply.status != 409 {
            // A webhook's refusal can quote the object.
            if !reply.is_success() {
                bail!("status {}: {}", reply.status, reply.complaint().replace(token.secret.expose(), "(secret)"));
            }
            return Ok(token);
        }
    }
    bail!("{ID_ATTEMPTS} random ids in a row were taken");
}

fn secret(token: &Token, groups: Option<&str>, ttl: Duration) -> Value {
    let mut data = json!({
        "token-id": token.id.to_string(),
        "token-secret": token.secret.expose(),
        "expiration": rfc3339(SystemTime::now() + ttl),
        "usage-bootstrap-authentication": "true",
    });
    if let Some(groups) = groups {
        data["auth-extra-groups"] = groups.into();
    }
    json!({
        "metadata": {
            "name": format!("bootstrap-token-{}", token.id),
            "labels": {"app.kubernetes.io/managed-by": "node-authorizer"},
        },
        "type": "bootstrap.kubernetes.io/token",
        "stringData": data,
    })
}

pub fn start_cleaning(server: &Arc<Server>) -> Result<()> {
    (0..THREADS).try_for_each(|_| {
        let server = server.clone();
        repeat("token-cleaner", move || {
            let (id, Outstanding { holder, failed_deletes }) = server.tokens.0.take();
            let Err(error) = delete(&server, id) else { return };
            if failed_deletes == 0 {
                warn!("cannot delete the token {id}, and will keep trying: {error:#}");
            }
            if failed_deletes < DELETE_ATTEMPTS {
                server.tokens.0.schedule_if_absent(
                    id,
                    Outstanding { holder, failed_deletes: failed_deletes + 1 },
                    RETRY_AFTER,
                );
            }
        })
    })
}

fn delete(server: &Server, id: TokenId) -> Result<()> {
    let path = format!("{SECRETS}/bootstrap-token-{id}");
    let reply = server.api.get().send("DELETE", &path, JSON, &json!({}), Deadline::after(DELETE_TIMEOUT))?;
    // The original's RBAC has no delete, and leaves expired tokens to Kubernetes' token cleaner.
    let left_to_kubernetes = reply.status == 403 && !server.config.features.bind_node_name;
    if reply.status != 404 && !left_to_kubernetes {
        reply.success()?;
        debug!("deleted the token {id}");
    }
    Ok(())
}
