//! For trials: whoever holds the shared client certificate gets the name that it asks for.

use super::x509::ByCertificate;
use crate::identity::machine::{Enrolment, Machine, Ownership};
use crate::identity::source::{JoinRequest, Naming, ProofKind, Source, WhenCopied};
use crate::protocol::{Identity, Refusal};

const NAME: &str = "alwaysallow";

pub const SOURCE: Source = Source {
    name: NAME,
    naming: Naming::Asked,
    id_is_key_hash: false,
    is_cloud: false,
    when_copied: WhenCopied::OtherIdentity,
    check: |_| Ok(ProofKind::Certificate),
    prover: |settings| {
        let name = settings.node_name.clone();
        let enrolment = move || Ok(Enrolment { identity: Identity::new(NAME, name.as_str()), name: name.clone() });
        Ok(Box::new(ByCertificate(enrolment)))
    },
    authorizer: |_| Ok(Box::new(ByCertificate(authorize))),
};

fn authorize(join: &JoinRequest) -> Result<Machine, Refusal> {
    let name = join.asked_name;
    let machine = Machine::owning_name(Identity::new(NAME, name.as_str()), name.clone());
    Ok(Machine { ownership: Ownership::Nothing, ..machine })
}
