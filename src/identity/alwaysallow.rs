//! For trials: whoever holds the shared client certificate gets the name that it asks for.

use super::by_certificate::{ByCertificate, needs_no_challenge};
use super::{Authorizer, Challenge, Enrolment, Machine, Naming, Ownership, ProofKind, Registration, Source};
use crate::inventory::Machines;
use crate::protocol::Refusal;

pub const SOURCE: Source = Source {
    name: "alwaysallow",
    naming: Naming::Asked,
    id_is_key_hash: false,
    verifier: |settings| {
        let name = settings.node_name.clone();
        let enrolment = move || Ok(Enrolment { identity: SOURCE.identity(name.as_str()), name: name.clone() });
        Ok(Box::new(ByCertificate(enrolment)))
    },
    authorizer: |_| Ok(Box::new(AlwaysAllow)),
};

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
        let machine = Machine::owning_name(SOURCE.identity(name.as_str()), name.clone());
        Ok(Machine { ownership: Ownership::Nothing, ..machine })
    }
}
