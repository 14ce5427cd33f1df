//! What the node's half is like on every cloud.

use anyhow::Result;
use zeroize::Zeroizing;

use crate::base::retry::{AttemptError, OrRetry};
use crate::base::time::Deadline;
use crate::identity::machine::Enrolment;
use crate::identity::source::Prover;

/// The node asks the server for a nonce, and has the metadata service vouch for it. Every failure is worth
/// another attempt, because metadata services are slow to start and are updated while machines run.
pub trait CloudNode {
    fn proof(&self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>>;
    fn enrolment(&self, deadline: Deadline) -> Result<Enrolment>;
}

impl<T: CloudNode> Prover for T {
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
