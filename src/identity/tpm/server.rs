//! The server's half of the `tpm` source. It encrypts a secret to the node's TPM, and checks that the node has
//! recovered the secret. It needs no TPM, and does no I/O.

use anyhow::Context;
use zeroize::Zeroizing;

use super::credential::Credential;
use super::messages::{Proof, PublicAreas};
use super::public::{EndorsementKey, ObjectName};
use crate::base::random;
use crate::identity::authorizer::{Authorizer, Challenge, JoinRequest};
use crate::identity::enrolled::enrolled_machine;
use crate::identity::machine::Machine;
use crate::protocol::{Identity, Reason, Refusal};

const SECRET_BYTES: usize = 32;

pub struct TpmAuthorizer;

impl Authorizer for TpmAuthorizer {
    fn challenge(&self, request: &[u8]) -> Result<Challenge, Refusal> {
        let areas = PublicAreas::parse(request).map_err(malformed)?;
        let key = EndorsementKey::parse(&areas.endorsement_key).map_err(malformed)?;
        let object = ObjectName::of(&areas.object).map_err(malformed)?;
        let identity = key.identity();

        let secret = Zeroizing::new(random::bytes::<SECRET_BYTES>()?);
        let credential = Credential::make(&key, &object, &*secret)?;
        // The connection keeps the secret, followed by the identity of the only TPM that can recover it.
        let kept = [&*secret, identity.as_str().as_bytes()].concat();
        Ok(Challenge { reply: credential.to_json(), kept: kept.into() })
    }

    fn authorize(&self, join: &JoinRequest) -> Result<Machine, Refusal> {
        let proof = Proof::parse(join.document).map_err(malformed)?;
        let kept = join.challenge.and_then(|kept| kept.split_at_checked(SECRET_BYTES));
        let (secret, identity) =
            kept.ok_or_else(|| Reason::StaleProof.because("this connection has no unused challenge"))?;
        let identity: Identity = str::from_utf8(identity).context("internal error")?.parse()?;
        if !proof.is_of(secret) {
            let detail =
                format!("the proof does not match the challenge that this connection was given for {identity}");
            return Err(Reason::BadSignature.because(detail));
        }
        enrolled_machine(identity, join.machines)
    }
}

fn malformed(error: anyhow::Error) -> Refusal {
    Reason::BadProof.because(error.context("the server's --authorizer is tpm, and this is not what a TPM node sends"))
}
