//! Protects the clouds' proofs from replay: the node includes the server's nonce in its proof, and the server checks
//! the proof's period of validity.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use zeroize::Zeroizing;

use crate::base::retry::{AttemptError, OrRetry};
use crate::base::time::{Deadline, rfc3339};
use crate::identity::nonce::Nonce;
use crate::identity::prover::Prover;
use crate::protocol::{Identity, NodeName, Reason, Refusal};

/// The node's half of a cloud source. The node asks the server for a nonce, and gets a proof that includes the nonce
/// from the metadata service. Every failure is retried, because metadata services are slow to start and are updated
/// while machines run.
pub trait CloudNode {
    fn proof(&self, challenge: Nonce, deadline: Deadline) -> Result<Zeroizing<Vec<u8>>>;
    fn identity(&self, deadline: Deadline) -> Result<Identity>;
    /// The name that a server gives this machine by default.
    fn default_name(&self, deadline: Deadline) -> Result<NodeName>;
}

impl<T: CloudNode> Prover for T {
    fn challenge_request(&mut self, _: Deadline) -> Result<Option<Vec<u8>>, AttemptError> {
        Ok(Some(Vec::new()))
    }

    fn prove(&mut self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>, AttemptError> {
        Nonce::parse(challenge).and_then(|nonce| self.proof(nonce, deadline)).or_try_again()
    }

    fn identify(&mut self, deadline: Deadline) -> Result<Identity, AttemptError> {
        self.identity(deadline).or_try_again()
    }

    fn expected_name(&mut self, deadline: Deadline) -> Result<NodeName, AttemptError> {
        self.default_name(deadline).or_try_again()
    }
}

/// Checks that `now` is between `start` and `end`, give or take `skew`. The refusal lets the node try again, because
/// the server's clock may be the one that is wrong.
pub fn check_valid(what: &str, [start, end]: [SystemTime; 2], skew: Duration, now: SystemTime) -> Result<(), Refusal> {
    if start <= now + skew && now <= end + skew {
        return Ok(());
    }
    let [start, end, now] = [start, end, now].map(rfc3339);
    Err(Reason::StaleProof.because(format!("{what} is valid from {start} to {end}, and the server's clock says {now}")))
}
