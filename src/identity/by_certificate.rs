//! What `x509` and `alwaysallow` share. For both, the client certificate of the TLS handshake is the whole proof.

use anyhow::Result;
use zeroize::Zeroizing;

use crate::base::retry::{AttemptError, OrRetry};
use crate::base::time::Deadline;
use crate::identity::machine::{Enrolment, Machine};
use crate::identity::source::{Authorizer, Challenge, JoinRequest, ProofKind, Prover};
use crate::inventory::Machines;
use crate::protocol::{Reason, Refusal};

/// Either half, around a function that says which machine this is. The node sends nothing.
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

impl<F: Fn(&JoinRequest) -> Result<Machine, Refusal> + Send + Sync> Authorizer for ByCertificate<F> {
    fn proof_kind(&self) -> ProofKind {
        ProofKind::Certificate
    }

    fn challenge(&self, _: &[u8], _: &Machines) -> Result<Challenge, Refusal> {
        Err(Reason::BadProof.because("the server's --authorizer is x509 or alwaysallow, which has no challenge"))
    }

    fn authorize(&self, join: &JoinRequest) -> Result<Machine, Refusal> {
        self.0(join)
    }
}
