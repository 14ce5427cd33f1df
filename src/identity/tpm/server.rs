//! The server's half. It needs no TPM, and does no I/O.

use anyhow::Context;
use zeroize::Zeroizing;

use super::credential::Credential;
use super::messages::{Proof, PublicAreas};
use super::public::{EndorsementKey, ObjectName};
use crate::base::random;
use crate::identity::machine::Machine;
use crate::identity::source::{Authorizer, Challenge, JoinRequest};
use crate::inventory::Machines;
use crate::protocol::{Identity, NodeName, Reason, Refusal};

const SECRET_BYTES: usize = 32;

pub struct TpmAuthorizer;

impl Authorizer for TpmAuthorizer {
    fn challenge(&self, request: &[u8], machines: &Machines) -> Result<Challenge, Refusal> {
        let areas = PublicAreas::parse(request).map_err(malformed)?;
        let key = EndorsementKey::parse(&areas.endorsement_key).map_err(malformed)?;
        let object = ObjectName::of(&areas.object).map_err(malformed)?;
        let identity = key.identity();
        enrolled_name(&identity, machines)?;

        let secret = Zeroizing::new(random::bytes::<SECRET_BYTES>()?);
        let credential = Credential::make(&key, &object, &*secret).map_err(|refusal| refusal.of(&identity))?;
        Ok(Challenge { reply: credential.to_json(), kept: [&*secret, identity.as_str().as_bytes()].concat().into() })
    }

    fn authorize(&self, join: &JoinRequest) -> Result<Machine, Refusal> {
        let proof = Proof::parse(join.document).map_err(malformed)?;
        let kept = join.challenge.and_then(|kept| kept.split_at_checked(SECRET_BYTES));
        let (secret, identity) =
            kept.ok_or_else(|| Reason::StaleProof.because("this connection has no unused challenge"))?;
        let identity: Identity = str::from_utf8(identity).context("internal error")?.parse()?;
        if !proof.is_of(secret) {
            let detail = "the proof is not that of the credential made for this connection and endorsement key";
            return Err(Reason::BadSignature.because(detail).of(&identity));
        }
        // The file may have changed since the challenge.
        let name = enrolled_name(&identity, join.machines)?;
        Ok(Machine::owning_name(identity, name))
    }
}

/// A machine that is both enrolled and banned passes here. The server refuses it after its proof.
fn enrolled_name(identity: &Identity, machines: &Machines) -> Result<NodeName, Refusal> {
    let refusal = match machines.enrolled(identity) {
        Some(enrolled) => return Ok(enrolled.name),
        None if machines.bans_identity(identity) => Reason::Banned.because(format!("the machine {identity} is banned")),
        None => Reason::NotEnrolled.because(format!("{identity} is not enrolled")),
    };
    Err(refusal.of(identity))
}

fn malformed(error: anyhow::Error) -> Refusal {
    Reason::BadProof.because(error.context("the server's --authorizer is tpm, and this is not what a TPM node sends"))
}
