//! Issuing certificates.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use der::asn1::{Any, BitString, Ia5String, OctetString};
use der::oid::AssociatedOid;
use der::oid::db::rfc4519::COMMON_NAME;
use der::oid::db::rfc5280::{ID_KP_CLIENT_AUTH, ID_KP_SERVER_AUTH};
use der::{Decode, Encode, Sequence, Tag};
use ring::digest::{SHA256, digest};
use rustls::SignatureScheme;
use rustls::pki_types::{AlgorithmIdentifier, alg_id};
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{
    AuthorityKeyIdentifier, BasicConstraints, ExtendedKeyUsage, KeyUsage, KeyUsages, SubjectAltName,
    SubjectKeyIdentifier,
};
use x509_cert::name::Name;
use x509_cert::serial_number::SerialNumber;
use x509_cert::time::{Time, Validity};

use super::certificate::CLUSTER_CA_URI;
use super::signature::Signed;
use super::{CaPin, Certificate, Credential, HostName, PrivateKey};
use crate::base::random;

/// A new certificate must work on a machine whose clock is a little behind.
const BACKDATING: Duration = Duration::from_secs(3600);

const SCHEMES: [(SignatureScheme, AlgorithmIdentifier); 4] = [
    (SignatureScheme::ECDSA_NISTP256_SHA256, alg_id::ECDSA_SHA256),
    (SignatureScheme::ECDSA_NISTP384_SHA384, alg_id::ECDSA_SHA384),
    (SignatureScheme::RSA_PKCS1_SHA256, alg_id::RSA_PKCS1_SHA256),
    (SignatureScheme::ED25519, alg_id::ED25519),
];

pub enum Purpose<'a> {
    Authority,
    /// With the cluster CAs that nodes are to accept from this server.
    Server(&'a [HostName], &'a [CaPin]),
    Client,
}

/// A CA whose key we hold.
pub struct Authority(Credential);

/// Whom a certificate is for.
struct Subject {
    name: Name,
    /// In PKIX form.
    public_key: Vec<u8>,
    key_id: OctetString,
}

// x509-cert's own builder needs RustCrypto's signers, and ours are ring's.
#[derive(Sequence)]
struct ToBeSigned {
    #[asn1(context_specific = "0")]
    version: u8,
    serial: SerialNumber,
    algorithm: Any,
    issuer: Name,
    validity: Validity,
    subject: Name,
    public_key: Any,
    #[asn1(context_specific = "3")]
    extensions: Vec<Extension>,
}

impl Authority {
    pub fn new(credential: Credential) -> Result<Self> {
        ensure!(credential.leaf.is_ca(), "the certificate is not a CA (it lacks CA:TRUE)");
        credential.leaf.check_not_expired(SystemTime::now())?;
        Ok(Self(credential))
    }

    pub fn self_signed(common_name: &str, key: &PrivateKey, lifetime: Duration) -> Result<Certificate> {
        let subject = Subject::new(common_name, key)?;
        sign(None, key, subject, &Purpose::Authority, SystemTime::now() + lifetime)
    }

    /// Makes a CA's certificate again, from its key and from a certificate that it has `issued`. The name and the key
    /// identifier are those in `issued`, so the old certificate and the new one can each stand in for the other.
    pub fn renewed(issued: &Certificate, key: &PrivateKey, lifetime: Duration) -> Result<Certificate> {
        let mut subject = Subject::with_name(issued.fields().issuer().clone(), key)?;
        if let Ok(Some((_, AuthorityKeyIdentifier { key_identifier: Some(id), .. }))) = issued.fields().get_extension()
        {
            subject.key_id = id;
        }
        sign(None, key, subject, &Purpose::Authority, SystemTime::now() + lifetime)
    }

    pub fn credential(&self) -> &Credential {
        &self.0
    }

    /// The certificate never outlasts the CA.
    pub fn issue(
        &self,
        common_name: &str,
        key: &PrivateKey,
        purpose: &Purpose,
        lifetime: Duration,
    ) -> Result<Certificate> {
        let not_after = self.0.leaf.not_after().min(SystemTime::now() + lifetime);
        sign(Some(&self.0.leaf), &self.0.key, Subject::new(common_name, key)?, purpose, not_after)
    }
}

impl Subject {
    fn new(common_name: &str, key: &PrivateKey) -> Result<Self> {
        // This is put together by hand to keep the binary small. Parsing a name would link a table of all known OIDs.
        let attribute =
            AttributeTypeAndValue { oid: COMMON_NAME, value: Any::new(Tag::Utf8String, common_name.as_bytes())? };
        let set_of_attributes = Any::new(Tag::Set, attribute.to_der()?)?;
        let sequence_of_sets = [set_of_attributes].to_der()?;
        Self::with_name(Name::from_der(&sequence_of_sets)?, key)
    }

    fn with_name(name: Name, key: &PrivateKey) -> Result<Self> {
        let public_key = key.public_key();
        let key_id = OctetString::new(&digest(&SHA256, &public_key).as_ref()[..20])?;
        Ok(Self { name, public_key, key_id })
    }
}

fn sign(
    issuer: Option<&Certificate>,
    issuer_key: &PrivateKey,
    subject: Subject,
    purpose: &Purpose,
    not_after: SystemTime,
) -> Result<Certificate> {
    let (signer, algorithm) = SCHEMES
        .iter()
        .find_map(|(scheme, algorithm)| Some((issuer_key.signer.choose_scheme(&[*scheme])?, algorithm)))
        .context("the CA's key cannot sign certificates")?;
    let algorithm = Any::new(Tag::Sequence, algorithm.as_ref())?;
    let content = ToBeSigned {
        version: 2,
        serial: SerialNumber::new(&random::bytes::<16>()?)?,
        algorithm: algorithm.clone(),
        issuer: issuer.map_or(&subject.name, |issuer| issuer.fields().subject()).clone(),
        validity: Validity::new(Time::try_from(SystemTime::now() - BACKDATING)?, Time::try_from(not_after)?),
        subject: subject.name,
        public_key: Any::from_der(&subject.public_key)?,
        extensions: extensions(issuer, subject.key_id, purpose)?,
    };
    let content = content.to_der()?;
    let signature = BitString::from_bytes(&signer.sign(&content)?)?;
    Certificate::from_der(&Signed { content: Any::from_der(&content)?, algorithm, signature }.to_der()?)
}

fn extensions(issuer: Option<&Certificate>, key_id: OctetString, purpose: &Purpose) -> Result<Vec<Extension>> {
    let ca = matches!(purpose, Purpose::Authority);
    let usage = if ca { KeyUsages::KeyCertSign | KeyUsages::CRLSign } else { KeyUsages::DigitalSignature.into() };
    let mut extensions = vec![
        extension(true, &BasicConstraints { ca, path_len_constraint: None })?,
        extension(true, &KeyUsage(usage))?,
        extension(false, &SubjectKeyIdentifier(key_id))?,
    ];
    if let Some(Ok(Some((_, SubjectKeyIdentifier(id))))) = issuer.map(|issuer| issuer.fields().get_extension()) {
        extensions.push(extension(false, &AuthorityKeyIdentifier { key_identifier: Some(id), ..Default::default() })?);
    }
    match purpose {
        Purpose::Authority => {}
        Purpose::Client => extensions.push(extension(false, &ExtendedKeyUsage(vec![ID_KP_CLIENT_AUTH]))?),
        Purpose::Server(hosts, cluster_cas) => {
            extensions.push(extension(false, &ExtendedKeyUsage(vec![ID_KP_SERVER_AUTH]))?);
            let mut names = hosts.iter().map(general_name).collect::<Result<Vec<_>>>()?;
            for pin in *cluster_cas {
                names.push(GeneralName::UniformResourceIdentifier(Ia5String::new(&format!("{CLUSTER_CA_URI}{pin}"))?));
            }
            if !names.is_empty() {
                extensions.push(extension(false, &SubjectAltName(names))?);
            }
        }
    }
    Ok(extensions)
}

fn extension<T: AssociatedOid + Encode>(critical: bool, value: &T) -> Result<Extension> {
    Ok(Extension { extn_id: T::OID, critical, extn_value: OctetString::new(value.to_der()?)? })
}

fn general_name(name: &HostName) -> Result<GeneralName> {
    Ok(match name {
        HostName::Ip(address) => GeneralName::from(*address),
        HostName::Dns(name) => GeneralName::DnsName(Ia5String::new(name)?),
    })
}
