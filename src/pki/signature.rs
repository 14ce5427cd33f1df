//! The outer form that certificates and certificate requests share.

use der::asn1::{Any, BitString};
use der::{Encode, Sequence};
use rustls::pki_types::SubjectPublicKeyInfoDer;

use super::provider::provider;

#[derive(Sequence)]
pub struct Signed {
    pub content: Any,
    pub algorithm: Any,
    pub signature: BitString,
}

impl Signed {
    /// The public key is in PKIX form.
    pub fn is_signed_by(&self, public_key: &[u8]) -> bool {
        let public_key = SubjectPublicKeyInfoDer::from(public_key);
        let (Ok(key), Ok(content)) = (webpki::RawPublicKeyEntity::try_from(&public_key), self.content.to_der()) else {
            return false;
        };
        let signature = self.signature.as_bytes().unwrap_or_default();
        provider().signature_verification_algorithms.all.iter().any(|algorithm| {
            algorithm.signature_alg_id().as_ref() == self.algorithm.value()
                && key.verify_signature(*algorithm, &content, signature).is_ok()
        })
    }
}
