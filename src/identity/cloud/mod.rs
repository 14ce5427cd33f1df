//! What the cloud sources share. Retries are in [`crate::net::Call`].

mod cache;
mod instance;
mod nonce;

use anyhow::{Context, Result};
use zeroize::Zeroizing;

pub use cache::{Cached, Expiring};
pub use instance::{Instance, Marks, Tag};
pub use nonce::Nonce;

use super::{Enrolment, Verifier};
use crate::base::retry::{AttemptError, OrRetry};
use crate::base::time::Deadline;
use crate::net::BaseUrl;

/// A node's half that asks for a nonce, and has the metadata service vouch for it. Any failure may pass.
pub trait CloudNode {
    fn proof(&self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>>;
    fn enrolment(&self, deadline: Deadline) -> Result<Enrolment>;
}

impl<T: CloudNode> Verifier for T {
    fn challenge_request(&mut self, _: Deadline) -> Result<Option<Vec<u8>>, AttemptError> {
        Ok(Some(Vec::new()))
    }

    fn prove(&mut self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>, AttemptError> {
        self.proof(challenge, deadline).or_try_again()
    }

    fn describe(&mut self, deadline: Deadline) -> Result<Enrolment, AttemptError> {
        self.enrolment(deadline).or_try_again()
    }
}

/// An environment variable; an empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A cloud's service, which the variable `name` can move.
pub fn endpoint(name: &str, default: &str) -> Result<BaseUrl> {
    BaseUrl::parse_protected(variable(name).as_deref().unwrap_or(default)).with_context(|| format!("${name}"))
}
