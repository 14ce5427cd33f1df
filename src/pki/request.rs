//! A PKCS#10 certificate request.

use anyhow::{Context, Result, anyhow, bail, ensure};
use der::oid::AssociatedOid;
use der::oid::db::rfc4519::{COMMON_NAME, ORGANIZATION_NAME};
use der::oid::db::rfc5912::ID_EXTENSION_REQ;
use der::{Decode, Encode, Tag, Tagged};
use rustls::pki_types::CertificateSigningRequestDer;
use rustls::pki_types::pem::PemObject;
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::{DirectoryString, GeneralName};
use x509_cert::request::CertReqInfo;

use super::certificate::HostName;
use super::signature::Signed;

/// A request whose self-signature holds.
pub struct CertificateRequest(CertReqInfo);

impl CertificateRequest {
    /// Takes one PEM block and nothing else, so that the signer cannot read another request than we do.
    pub fn verify_pem(text: &[u8]) -> Result<Self> {
        let blocks = text.windows(10).filter(|window| window == b"-----BEGIN").count();
        ensure!(blocks == 1, "it is not exactly one PEM block");
        let der = CertificateSigningRequestDer::from_pem_slice(text).map_err(|_| anyhow!("it is not a PEM request"))?;
        let signed = Signed::from_der(&der).context("it is not PKCS#10")?;
        ensure!(signed.algorithm.tag() == Tag::Sequence, "it is not PKCS#10");
        let info = CertReqInfo::from_der(&signed.content.to_der()?).context("it is not PKCS#10")?;
        ensure!(signed.is_signed_by(&info.public_key.to_der()?), "its self-signature is not valid");
        Ok(Self(info))
    }

    /// Whether the subject is these two attributes and no more.
    pub fn has_only_subject(&self, organization: &str, common_name: &str) -> bool {
        let has = |oid, text| {
            let mut values = self.0.subject.iter().filter(|attribute| attribute.oid == oid);
            values.any(|attribute| DirectoryString::try_from(&attribute.value).is_ok_and(|value| value.value() == text))
        };
        self.0.subject.iter().count() == 2 && has(ORGANIZATION_NAME, organization) && has(COMMON_NAME, common_name)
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

    /// The DNS names and addresses that it asks for. Asking for anything else is an error.
    pub fn only_host_names(&self) -> Result<Vec<HostName>> {
        let only = "it must ask for one list of alternative names, and for no other extension";
        let [attribute] = self.0.attributes.as_slice() else { bail!(only) };
        let [requested] = attribute.values.as_slice() else { bail!(only) };
        ensure!(attribute.oid == ID_EXTENSION_REQ, only);
        let [extension] = &Vec::<Extension>::from_der(&requested.to_der()?).context(only)?[..] else { bail!(only) };
        ensure!(extension.extn_id == SubjectAltName::OID, only);
        let SubjectAltName(names) = SubjectAltName::from_der(extension.extn_value.as_bytes()).context(only)?;
        let host_name = |name: &GeneralName| match HostName::from_general_name(name) {
            // An IPv4 address in IPv6 form is the same address to a TLS client.
            Some(HostName::Ip(address)) => Ok(HostName::Ip(address.to_canonical())),
            Some(name) => Ok(name),
            None => bail!("it asks for a name that is neither a DNS name nor an address"),
        };
        names.iter().map(host_name).collect()
    }
}
