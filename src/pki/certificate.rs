//! What we read from an X.509 certificate.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use der::oid::db::rfc4519::COMMON_NAME;
use der::{Decode, Encode};
use ring::digest::{SHA256, digest};
use rustls::pki_types::{CertificateDer, DnsName};
use x509_cert::certificate::{CertificateInner, Raw, TbsCertificateInner, Version};
use x509_cert::ext::pkix::name::{DirectoryString, GeneralName};
use x509_cert::ext::pkix::{BasicConstraints, SubjectAltName};
use x509_cert::name::Name;

use super::signature::Signed;
use super::tls_error::ClockBehind;
use crate::base::time::rfc3339;

#[derive(Clone, Debug)]
pub struct Certificate {
    der: CertificateDer<'static>,
    parsed: CertificateInner<Raw>,
}

/// A name that a serving certificate can carry, in one spelling.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostName {
    Ip(IpAddr),
    Dns(String),
}

/// Names a CA by the SHA-256 of its public key, as kubeadm's `--discovery-token-ca-cert-hash` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CaPin([u8; 32]);

/// A server's certificate has one URI name that starts like this for each cluster CA that nodes will accept from
/// that server.
pub(super) const CLUSTER_CA_URI: &str = "node-authorizer:cluster-ca:";

impl Certificate {
    pub fn from_der(der: &[u8]) -> Result<Self> {
        let parsed = CertificateInner::from_der(der).context("not an X.509 certificate")?;
        Ok(Self { der: der.to_vec().into(), parsed })
    }

    pub fn der(&self) -> &CertificateDer<'static> {
        &self.der
    }

    pub fn fields(&self) -> &TbsCertificateInner<Raw> {
        self.parsed.tbs_certificate()
    }

    /// The subject's common name, unless it has none or several.
    pub fn common_name(&self) -> Option<String> {
        common_name(self.fields().subject())
    }

    pub fn issuer_common_name(&self) -> Option<String> {
        common_name(self.fields().issuer())
    }

    /// The public key in PKIX form.
    pub fn public_key(&self) -> Vec<u8> {
        self.fields().subject_public_key_info().to_der().unwrap_or_default()
    }

    pub fn not_before(&self) -> SystemTime {
        self.fields().validity().not_before.to_system_time()
    }

    pub fn not_after(&self) -> SystemTime {
        self.fields().validity().not_after.to_system_time()
    }

    pub fn is_ca(&self) -> bool {
        matches!(self.fields().get_extension::<BasicConstraints>(), Ok(Some((_, constraints))) if constraints.ca)
    }

    /// Compares names only, and many CAs share a name. [`Self::is_signed_by`] tells them apart.
    pub fn names_as_issuer(&self, issuer: &Self) -> bool {
        self.fields().issuer() == issuer.fields().subject()
    }

    /// Checks the signature alone, and not the dates or what the issuer may sign.
    pub fn is_signed_by(&self, issuer: &Self) -> bool {
        self.names_as_issuer(issuer) && self.is_signed_by_key(&issuer.public_key())
    }

    /// The public key is in PKIX form.
    pub fn is_signed_by_key(&self, public_key: &[u8]) -> bool {
        Signed::from_der(&self.der).is_ok_and(|signed| signed.is_signed_by(public_key))
    }

    pub fn pin(&self) -> CaPin {
        let hash = digest(&SHA256, &self.public_key());
        CaPin(std::array::from_fn(|index| hash.as_ref()[index]))
    }

    pub fn host_names(&self) -> Vec<HostName> {
        self.alternative_names().iter().filter_map(HostName::from_general_name).collect()
    }

    /// The cluster CAs that nodes will accept from the server with this certificate.
    pub fn named_cluster_cas(&self) -> Vec<CaPin> {
        let pin = |name: &GeneralName| match name {
            GeneralName::UniformResourceIdentifier(uri) => uri.as_str().strip_prefix(CLUSTER_CA_URI)?.parse().ok(),
            _ => None,
        };
        self.alternative_names().iter().filter_map(pin).collect()
    }

    fn alternative_names(&self) -> Vec<GeneralName> {
        match self.fields().get_extension() {
            Ok(Some((_, SubjectAltName(names)))) => names,
            _ => Vec::new(),
        }
    }

    pub fn check_not_expired(&self, now: SystemTime) -> Result<()> {
        ensure!(
            now <= self.not_after(),
            "the certificate expired at {}, and this machine's clock says {}; replace it, or correct the clock",
            rfc3339(self.not_after()),
            rfc3339(now)
        );
        Ok(())
    }

    pub fn check_started(&self, now: SystemTime) -> Result<(), ClockBehind> {
        let valid_from = self.not_before();
        if now < valid_from { Err(ClockBehind { now, valid_from }) } else { Ok(()) }
    }

    /// Plain openssl commands make v1 certificates and self-signed CAs. Go takes them as TLS peers, but rustls does not.
    pub fn check_usable_as_leaf(&self) -> Result<()> {
        const REMEDY: &str = "issue it again with `node-authorizer certs`, or with openssl and the extension \
                              basicConstraints=CA:FALSE";
        if self.fields().version() != Version::V3 {
            bail!("the certificate is X.509 v1, and TLS here needs v3; {REMEDY}");
        }
        ensure!(!self.is_ca(), "the certificate is a CA (CA:TRUE), which cannot be a TLS peer; {REMEDY}");
        Ok(())
    }
}

impl PartialEq for Certificate {
    fn eq(&self, other: &Self) -> bool {
        self.der == other.der
    }
}

fn common_name(subject: &Name) -> Option<String> {
    let mut names = subject.iter().filter(|attribute| attribute.oid == COMMON_NAME);
    let (Some(only), None) = (names.next(), names.next()) else { return None };
    DirectoryString::try_from(&only.value).ok().map(String::from)
}

impl FromStr for CaPin {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let hash = text.strip_prefix("sha256:").and_then(|digits| hex::FromHex::from_hex(digits).ok());
        hash.map(Self).context("a CA is named as sha256: and 64 hexadecimal digits")
    }
}

impl fmt::Display for CaPin {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "sha256:{}", hex::encode(self.0))
    }
}

impl FromStr for HostName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if let Ok(address) = text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>() {
            return Ok(Self::Ip(address.to_canonical()));
        }
        let name = text.trim_end_matches('.').to_ascii_lowercase();
        ensure!(DnsName::try_from(name.as_str()).is_ok(), "{text:?} is neither a DNS name nor an IP address");
        Ok(Self::Dns(name))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(formatter),
            Self::Dns(name) => name.fmt(formatter),
        }
    }
}

impl HostName {
    /// `None` for the other kinds of name, such as an email address or a URI.
    pub(super) fn from_general_name(name: &GeneralName) -> Option<Self> {
        match name {
            GeneralName::DnsName(name) => Some(Self::Dns(name.as_str().to_ascii_lowercase())),
            GeneralName::IpAddress(octets) => <[u8; 4]>::try_from(octets.as_bytes())
                .map(IpAddr::from)
                .or_else(|_| <[u8; 16]>::try_from(octets.as_bytes()).map(IpAddr::from))
                .ok()
                .map(Self::Ip),
            _ => None,
        }
    }

    pub fn as_ip(&self) -> Option<IpAddr> {
        if let Self::Ip(address) = self { Some(*address) } else { None }
    }

    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Ip(address) => address.is_loopback(),
            Self::Dns(name) => name == "localhost",
        }
    }
}
