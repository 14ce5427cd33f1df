//! Bootstrap tokens as the API server stores them: Secrets in `kube-system`.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::api::{Api, JSON};
use super::records::MANAGED_BY;
use super::status::{Rejected, accepted, is_not_found};
use crate::base::time::{Deadline, rfc3339};
use crate::protocol::{Token, TokenId};

const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";
const REHEARSE: &str = "/api/v1/namespaces/kube-system/secrets?dryRun=All";
const ID_ATTEMPTS: usize = 3;

/// Calls `litter` for each token that may have been stored without a clear answer, so that the caller can delete it.
pub fn create(
    api: &Api,
    groups: Option<&str>,
    lifetime: Duration,
    deadline: Deadline,
    litter: &dyn Fn(TokenId),
) -> Result<Token> {
    for _ in 0..ID_ATTEMPTS {
        let token = Token::generate()?;
        let outcome = api.send("POST", SECRETS, JSON, &secret(&token, groups, lifetime), deadline);
        // A 409 usually means that the id is taken. But it is also the answer to our own second try, if the
        // answer to the first was lost.
        if outcome.as_ref().map_or(true, |reply| reply.status == 409 || reply.status >= 500) {
            litter(token.id);
        }
        let reply = outcome?;
        if reply.is_success() {
            return Ok(token);
        }
        if reply.status != 409 {
            // A webhook's refusal can quote the object.
            bail!("status {}: {}", reply.status, reply.complaint().replace(token.secret.expose(), "(secret)"));
        }
    }
    bail!("{ID_ATTEMPTS} random ids in a row were taken");
}

/// Returns whether the token was still there.
pub fn delete(api: &Api, id: TokenId, deadline: Deadline) -> Result<bool> {
    let name = secret_name(id);
    let reply = api.send("DELETE", &format!("{SECRETS}/{name}"), JSON, &json!({}), deadline)?;
    if is_not_found(&reply, &name) { Ok(false) } else { accepted(reply).map(|_| true) }
}

/// Has the API server judge such a token, and stores nothing.
pub fn rehearse(api: &Api, groups: Option<&str>, deadline: Deadline) -> Result<()> {
    let secret = secret(&Token::generate()?, groups, Duration::ZERO);
    accepted(api.ask(REHEARSE, &secret, deadline)?).map(drop).context("cannot create tokens")
}

/// A policy comes into force a moment after it is stored. So this makes a dry run of a Secret that is no token, which
/// the policy must refuse.
pub fn check_confined_to_tokens(api: &Api, deadline: Deadline) -> Result<()> {
    let reply = api.ask(REHEARSE, &json!({"metadata": {"name": "node-authorizer-policy-check"}}), deadline)?;
    if reply.status != 403 {
        accepted(reply)?;
        bail!(Rejected("the policy node-authorizer-tokens is not in force yet".to_owned()));
    }
    Ok(())
}

fn secret_name(id: TokenId) -> String {
    format!("bootstrap-token-{id}")
}

fn secret(token: &Token, groups: Option<&str>, lifetime: Duration) -> Value {
    let mut data = json!({
        "token-id": token.id.to_string(),
        "token-secret": token.secret.expose(),
        "expiration": rfc3339(SystemTime::now() + lifetime),
        "usage-bootstrap-authentication": "true",
    });
    if let Some(groups) = groups {
        data["auth-extra-groups"] = groups.into();
    }
    json!({
        "metadata": {"name": secret_name(token.id), "labels": {MANAGED_BY.0: MANAGED_BY.1}},
        "type": "bootstrap.kubernetes.io/token",
        "stringData": data,
    })
}
