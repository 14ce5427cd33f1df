//! Finding out whether the API server accepts bootstrap tokens at all. Only trying one tells.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use log::debug;

use super::api::WHO_AM_I;
use super::status::accepted;
use super::{Api, token};
use crate::base::time::Deadline;
use crate::protocol::Token;
use crate::protocol::binding::GROUP;

/// A new token usually works within 20 ms. This allows for an API server that is very busy.
const TIME_TO_WORK: Duration = Duration::from_secs(4);
/// It must outlast a difference between our clock and the API server's, as a node's token must.
const LIFETIME: Duration = Duration::from_secs(300);

/// The cause of an error when the API server turns a valid token away.
#[derive(Debug)]
pub struct TokenAuthOff;

impl std::error::Error for TokenAuthOff {}

impl fmt::Display for TokenAuthOff {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(
            "the API server does not accept bootstrap tokens; start every kube-apiserver with \
             --enable-bootstrap-token-auth, and check that its clock agrees with this machine's",
        )
    }
}

/// Creates a token that is bound to no name, signs in with it, and deletes it.
pub fn check(api: &Api, deadline: Deadline) -> Result<()> {
    let token = token::create(api, Some(GROUP), LIFETIME, deadline, &|_| ()).context("cannot create tokens")?;
    let outcome = sign_in(api, &token, deadline);
    // Nobody else knows this token, and it expires, so a failure to delete it does no harm.
    if let Err(error) = token::delete(api, token.id, Deadline::after(TIME_TO_WORK)) {
        debug!("cannot delete the trial token {}: {error:#}", token.id);
    }
    outcome
}

fn sign_in(api: &Api, token: &Token, deadline: Deadline) -> Result<()> {
    let (as_node, enough) = (api.with_token(&token.whole())?, Deadline::after(TIME_TO_WORK));
    let mut pause = Duration::from_millis(5);
    loop {
        let reply = as_node.ask(WHO_AM_I, &serde_json::json!({}), deadline)?;
        match reply.status {
            401 if enough.passed() => bail!(TokenAuthOff),
            401 if deadline.pause(pause) => pause = (pause * 2).min(Duration::from_millis(500)),
            401 => bail!("the API server has not accepted a new bootstrap token yet"),
            // Being forbidden to ask shows that the API server knows who we are.
            403 => return Ok(()),
            _ => return accepted(reply).map(drop),
        }
    }
}
