//! For trials: whoever holds the shared client certificate gets the name that it asks for.

use zeroize::Zeroizing;

use super::machines::Machines;
use super::{
    Authorizer, Challenge, Enrolment, Identity, Machine, Naming, Ownership, ProofKind, Registration, Source, Verifier,
    needs_no_challenge,
};
use crate::base::exit::Failure;
use crate::base::time::Deadline;
use crate::protocol::{NodeName, Refusal};

pub const SOURCE: Source = Source {
    name: "alwaysallow",
    naming: Naming::Asked,
    verifier: |settings| Ok(Box::new(Claim(settings.node_name.clone()))),
    authorizer: |_| Ok(Box::new(AlwaysAllow)),
};

struct Claim(NodeName);

impl Verifier for Claim {
    fn challenge_request(&mut self, _: Deadline) -> Result<Option<Vec<u8>>, Failure> {
        Ok(None)
    }

    fn prove(&mut self, _: &[u8], _: Deadline) -> Result<Zeroizing<Vec<u8>>, Failure> {
        Ok(Zeroizing::default())
    }

    fn describe(&mut self, _: Deadline) -> Result<Enrolment, Failure> {
        Ok(Enrolment { identity: Identity::new(&SOURCE, self.0.as_str()), name: self.0.clone() })
    }
}

struct AlwaysAllow;

impl Authorizer for AlwaysAllow {
    fn proof_kind(&self) -> ProofKind {
        ProofKind::Certificate
    }

    fn challenge(&self, _: &[u8], _: &Machines) -> Result<Challenge, Refusal> {
        Err(needs_no_challenge(&SOURCE))
    }

    fn authorize(&self, registration: &Registration) -> Result<Machine, Refusal> {
        let name = registration.asked_name;
        let machine = Machine::owning_name(Identity::new(&SOURCE, name.as_str()), name.clone());
        Ok(Machine { ownership: Ownership::Nothing, ..machine })
    }
}
