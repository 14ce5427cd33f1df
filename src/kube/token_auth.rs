//! Finding out whether the API server accepts bootstrap tokens at all. Only trying one tells.

use std::cell::RefCell;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::api::WHO_AM_I;
use super::status::accepted;
use super::{Api, Rejected, token};
use crate::base::time::Deadline;
use crate::protocol::binding::GROUP;
use crate::protocol::{Token, TokenId};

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

/// The ids of trial tokens that may still be stored. Nobody else knows their secrets, and they expire.
#[derive(Default)]
pub struct Trials(RefCell<Vec<TokenId>>);

impl Trials {
    /// Creates a token that is bound to no name, signs in with it, and deletes it.
    pub fn check(&self, api: &Api, deadline: Deadline) -> Result<()> {
        let token = token::create(api, Some(GROUP), LIFETIME, deadline, &|id| self.0.borrow_mut().push(id));
        let outcome = sign_in(api, &token.context("cannot create tokens")?, deadline);
        self.clean_up(api);
        outcome
    }

    /// Returns false if that is worth another try.
    pub fn clean_up(&self, api: &Api) -> bool {
        let (mut ids, deadline) = (self.0.borrow_mut(), Deadline::after(TIME_TO_WORK));
        ids.retain(|id| token::delete(api, *id, deadline).is_err_and(|error| !error.is::<Rejected>()));
        ids.is_empty()
    }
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
