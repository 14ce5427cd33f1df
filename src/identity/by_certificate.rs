//! What `x509` and `alwaysallow` share. For both, the client certificate of the TLS handshake is the whole proof.

use anyhow::Result;
use zeroize::Zeroizing;

use crate::base::retry::{AttemptError, OrRetry};
use crate::base::time::Deadline;
use crate::identity::machine::Enrolment;
use crate::identity::source::Prover;
use crate::protocol::{Reason, Refusal};

/// A node's half that sends nothing. The function says what the machine would prove.
pub struct ByCertificate<F>(pub F);

impl<F: Fn() -> Result<Enrolment>> Prover for ByCertificate<F> {
    fn challenge_request(&mut self, _: Deadline) -> Result<Option<Vec<u8>>, AttemptError> {
        Ok(None)
    }

    fn prove(&mut self, _: &[u8], _: Deadline) -> Result<Zeroizing<Vec<u8>>, AttemptError> {
        Ok(Zeroizing::default())
    }

    fn describe(&mut self, _: Deadline) -> Result<Enrolment, AttemptError> {
        self.0().or_stop()
    }
}

pub fn needs_no_challenge(source: &str) -> Refusal {
    Reason::BadProof.because(format!("the server's --authorizer is {source}, which has no challenge"))
}
