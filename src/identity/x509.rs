//! A machine's own client certificate names it.

use std::path::Path;

use anyhow::{Context, Result};
use zeroize::Zeroizing;

use crate::base::retry::{AttemptError, OrRetry};
use crate::base::time::Deadline;
use crate::identity::machine::{Enrolment, Machine};
use crate::identity::source::{Authorizer, Challenge, JoinRequest, Naming, ProofKind, Prover, Source, WhenCopied};
use crate::pki::{pem, sha256_hex};
use crate::protocol::{Identity, NodeName, Reason, Refusal};

const NAME: &str = "x509";

pub const SOURCE: Source = Source {
    name: NAME,
    naming: Naming::ClientCertificate,
    id_is_key_hash: true,
    is_cloud: false,
    when_copied: WhenCopied::OtherIdentity,
    check: |_| Ok(ProofKind::Certificate),
    prover: |settings| {
        let path = settings.certificate.clone().context("--authorizer=x509 needs --tls-cert")?;
        Ok(Box::new(ByCertificate(move || enrolment(&path))))
    },
    authorizer: |settings| {
        let shared_name = settings.client_common_name.clone();
        Ok(Box::new(ByCertificate(move |join: &JoinRequest| authorize(join, &shared_name))))
    },
};

fn enrolment(certificate: &Path) -> Result<Enrolment> {
    let leaves = pem::read_certificates(certificate)?.into_iter().filter(|certificate| !certificate.is_ca());
    let path = certificate.display();
    let leaf = leaves.max_by_key(|leaf| leaf.not_after()).with_context(|| format!("{path} holds only CAs"))?;
    let name = leaf.common_name().with_context(|| format!("{path} does not have one common name"))?;
    let name = name.parse().with_context(|| format!("the common name in {path}"))?;
    Ok(Enrolment { identity: Identity::new(NAME, &sha256_hex(&leaf.public_key())), name })
}

/// `shared_name` is in the certificate that all nodes share under other sources.
fn authorize(join: &JoinRequest, shared_name: &str) -> Result<Machine, Refusal> {
    let certificate = join.certificate.ok_or_else(|| Reason::BadClientCert.because("none was presented"))?;
    let identity = Identity::new(NAME, &certificate.key_hash);
    let refuse = |detail| Reason::BadClientCert.because(detail).of(&identity);
    let common_name = certificate.common_name.as_deref().ok_or_else(|| refuse("it does not have one common name"))?;
    let shared_names = [shared_name, crate::protocol::DEFAULT_CLIENT_COMMON_NAME];
    if shared_names.iter().any(|shared| common_name.trim().eq_ignore_ascii_case(shared)) {
        return Err(refuse("the shared client certificate names no machine"));
    }
    if certificate.resembles_our_certificate {
        return Err(refuse("the server's certificate names no machine"));
    }
    let name = common_name.parse().map_err(|error| Reason::BadName.because(error).of(&identity))?;
    Ok(Machine::owning_name(identity, name))
}

/// Either half of `x509` or `alwaysallow`, around a function that says which machine this is. The client
/// certificate of the TLS handshake is the whole proof, so the node sends nothing.
pub struct ByCertificate<F>(pub F);

impl<F: Fn() -> Result<Enrolment>> Prover for ByCertificate<F> {
    fn challenge_request(&mut self, _: Deadline) -> Result<Option<Vec<u8>>, AttemptError> {
        Ok(None)
    }

    fn prove(&mut self, _: &[u8], _: Deadline) -> Result<Zeroizing<Vec<u8>>, AttemptError> {
        Ok(Zeroizing::default())
    }

    fn identify(&mut self, _: Deadline) -> Result<Identity, AttemptError> {
        Ok(self.0().or_stop()?.identity)
    }

    fn expected_name(&mut self, _: Deadline) -> Result<NodeName, AttemptError> {
        Ok(self.0().or_stop()?.name)
    }
}

impl<F: Fn(&JoinRequest) -> Result<Machine, Refusal> + Send + Sync> Authorizer for ByCertificate<F> {
    fn challenge(&self, _: &[u8]) -> Result<Challenge, Refusal> {
        Err(Reason::BadProof.because("the server's --authorizer is x509 or alwaysallow, which has no challenge"))
    }

    fn authorize(&self, join: &JoinRequest) -> Result<Machine, Refusal> {
        self.0(join)
    }
}
