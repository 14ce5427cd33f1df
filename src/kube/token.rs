//! Bootstrap tokens as the API server stores them: Secrets in `kube-system`.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::api::{Api, JSON};
use super::records::MANAGED_BY;
use super::status::accepted;
use crate::base::time::{Deadline, rfc3339};
use crate::protocol::{Token, TokenId};

const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";
const REHEARSE: &str = "/api/v1/namespaces/kube-system/secrets?dryRun=All";
/// Each lost answer costs one id.
const ID_ATTEMPTS: usize = 6;

/// Calls `before_sending` with each token that it tries, because one may be stored although the call fails.
pub fn create(
    api: &Api,
    groups: Option<&str>,
    lifetime: Duration,
    deadline: Deadline,
    before_sending: &dyn Fn(TokenId),
) -> Result<Token> {
    for _ in 0..ID_ATTEMPTS {
        let token = Token::generate()?;
        before_sending(token.id);
        let sent = api.send("POST", SECRETS, JSON, &secret(&token, groups, lifetime), deadline);
        // A 409 means that the id is taken, or answers our own second try if the first answer was lost.
        if sent.as_ref().is_ok_and(|reply| reply.status == 409) {
            continue;
        }
        if let Err(error) = sent.and_then(accepted) {
            // A webhook's refusal can quote the object.
            bail!("{}", format!("{error:#}").replace(token.secret.expose(), "(secret)"));
        }
        return Ok(token);
    }
    bail!("{ID_ATTEMPTS} tokens in a row had an id that was taken, or got no answer");
}

/// A token that is gone already is no error.
pub fn delete(api: &Api, id: TokenId, deadline: Deadline) -> Result<()> {
    api.delete(&format!("{SECRETS}/{}", secret_name(id)), deadline).map(drop)
}

/// Has the API server judge such a token, and stores nothing.
pub fn rehearse(api: &Api, groups: Option<&str>, deadline: Deadline) -> Result<()> {
    let secret = secret(&Token::generate()?, groups, Duration::ZERO);
    accepted(api.ask(REHEARSE, &secret, deadline)?).map(drop).context("cannot create tokens")
}

/// A policy comes into force a moment after it is stored. So this makes a dry run of a Secret that is no token, which
/// the policy must refuse.
pub fn is_confined_to_tokens(api: &Api, deadline: Deadline) -> Result<bool> {
    let reply = api.ask(REHEARSE, &json!({"metadata": {"name": "node-authorizer-policy-check"}}), deadline)?;
    if reply.status == 403 { Ok(true) } else { accepted(reply).map(|_| false) }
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
