//! A PKCS#10 certificate request.

use anyhow::{Context, Result, anyhow, ensure};
use der::asn1::{AnyRef, BitStringRef, ObjectIdentifier};
use der::{Decode, Encode, Sequence, Tag, Tagged};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateSigningRequestDer, SubjectPublicKeyInfoDer};
use x509_cert::ext::pkix::name::DirectoryString;
use x509_cert::request::CertReqInfo;

use super::certificate::COMMON_NAME;
use super::provider;

const ORGANIZATION: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.10");

/// A request whose self-signature holds.
pub struct CertificateRequest(CertReqInfo);

#[derive(Sequence)]
struct Envelope<'a> {
    content: AnyRef<'a>,
    algorithm: AnyRef<'a>,
    signature: BitStringRef<'a>,
}

impl CertificateRequest {
    /// Takes one PEM block and nothing else, so that the signer cannot read another request than we do.
    pub fn verify_pem(text: &[u8]) -> Result<Self> {
        let blocks = text.windows(10).filter(|window| window == b"-----BEGIN").count();
        ensure!(blocks == 1, "it is not exactly one PEM block");
        let der = CertificateSigningRequestDer::from_pem_slice(text).map_err(|_| anyhow!("it is not a PEM request"))?;
        let envelope = Envelope::from_der(&der).context("it is not PKCS#10")?;
        ensure!(envelope.algorithm.tag() == Tag::Sequence, "it is not PKCS#10");
        let content = envelope.content.to_der()?;
        let info = CertReqInfo::from_der(&content).context("it is not PKCS#10")?;

        let public_key = SubjectPublicKeyInfoDer::from(info.public_key.to_der()?);
        let key = webpki::RawPublicKeyEntity::try_from(&public_key).map_err(|_| anyhow!("its key is malformed"))?;
        let signature = envelope.signature.as_bytes().unwrap_or_default();
        let mut algorithms = provider().signature_verification_algorithms.all.iter();
        let signed = algorithms.any(|algorithm| {
            algorithm.signature_alg_id().as_ref() == envelope.algorithm.value()
                && key.verify_signature(*algorithm, &content, signature).is_ok()
        });
        ensure!(signed, "its self-signature is not valid");
        Ok(Self(info))
    }

    /// Whether the subject is these two attributes and no more.
    pub fn has_only_subject(&self, organization: &str, common_name: &str) -> bool {
        let has = |oid, text| {
            let mut values = self.0.subject.iter().filter(|attribute| attribute.oid == oid);
            values.any(|attribute| DirectoryString::try_from(&attribute.value).is_ok_and(|value| value.value() == text))
        };
        self.0.subject.iter().count() == 2 && has(ORGANIZATION, organization) && has(COMMON_NAME, common_name)
    }

    /// The values of the subject's attributes, for a message.
    pub fn subject(&self) -> String {
        let values = self.0.subject.iter().map(|attribute| String::from_utf8_lossy(attribute.value.value()));
        values.collect::<Vec<_>>().join(", ")
    }

    /// Alternative names and other extensions travel as attributes.
    pub fn has_attributes(&self) -> bool {
        !self.0.attributes.is_empty()
    }
}
