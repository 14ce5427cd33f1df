//! The body of `POST /authorize`: a public key, and its signature of the server's challenge. No I/O.

use anyhow::{Context, Result, anyhow};
use rustls::SignatureScheme;
use rustls::pki_types::SubjectPublicKeyInfoDer;
use serde::{Deserialize, Serialize};

use crate::base::text::{from_base64, from_json, to_base64};
use crate::pki::{PrivateKey, sha256_hex};
use crate::protocol::Identity;

pub const SOURCE_NAME: &str = "key";

/// Both fields are in base64.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
struct EncodedProof {
    /// A P-256 key in PKIX form.
    public_key: String,
    /// ECDSA with SHA-256, in ASN.1.
    signature: String,
}

pub struct KeyProof {
    public_key: Vec<u8>,
    signature: Vec<u8>,
}

pub fn identity_of(public_key: &[u8]) -> Identity {
    Identity::new(SOURCE_NAME, &sha256_hex(public_key))
}

impl KeyProof {
    pub fn sign(key: &PrivateKey, cluster_name: &str, nonce: &str) -> Result<Self> {
        let signer = key.signer.choose_scheme(&[SignatureScheme::ECDSA_NISTP256_SHA256]);
        let signer = signer.context("this machine's key is not a P-256 key")?;
        let signature =
            signer.sign(&signed_text(cluster_name, nonce)).map_err(|error| anyhow!("cannot sign: {error}"))?;
        Ok(Self { public_key: key.public_key(), signature })
    }

    /// The identity of the key, if that key has signed this challenge.
    pub fn verify(&self, cluster_name: &str, nonce: &str) -> Option<Identity> {
        let public_key = SubjectPublicKeyInfoDer::from(self.public_key.as_slice());
        let signer = webpki::RawPublicKeyEntity::try_from(&public_key).ok()?;
        let text = signed_text(cluster_name, nonce);
        signer.verify_signature(webpki::ring::ECDSA_P256_SHA256, &text, &self.signature).ok()?;
        Some(identity_of(&self.public_key))
    }

    pub fn to_json(&self) -> Result<Vec<u8>> {
        let body = EncodedProof { public_key: to_base64(&self.public_key), signature: to_base64(&self.signature) };
        Ok(serde_json::to_vec(&body)?)
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        let body: EncodedProof = from_json(json)?;
        Ok(Self {
            public_key: from_base64(&body.public_key).context("PublicKey")?,
            signature: from_base64(&body.signature).context("Signature")?,
        })
    }
}

/// The fixed first line ensures that the signature cannot be passed off as a signature of anything else.
fn signed_text(cluster_name: &str, nonce: &str) -> Vec<u8> {
    format!("node-authorizer key proof\n{cluster_name}\n{nonce}").into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_only_for_its_key_its_cluster_and_its_nonce() {
        let [key, other_key] = [(); 2].map(|()| PrivateKey::generate().unwrap());
        let proof = KeyProof::parse(&KeyProof::sign(&key, "cluster", "nonce").unwrap().to_json().unwrap()).unwrap();
        assert_eq!(proof.verify("cluster", "nonce"), Some(identity_of(&key.public_key())));
        assert_eq!([proof.verify("other", "nonce"), proof.verify("cluster", "other")], [None, None]);
        for public_key in [other_key.public_key(), Vec::new()] {
            let forged = KeyProof { public_key, signature: proof.signature.clone() };
            assert_eq!(forged.verify("cluster", "nonce"), None);
        }
    }
}
