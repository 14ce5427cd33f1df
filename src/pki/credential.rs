//! A private key, and the certificates that belong to it.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::sign::{CertifiedKey, SigningKey};
use zeroize::{Zeroize, Zeroizing};

use super::provider::provider;
use super::{Certificate, pem};
use crate::base::files;

pub struct PrivateKey {
    der: PrivateKeyDer<'static>,
    pub signer: Arc<dyn SigningKey>,
}

#[derive(Clone)]
pub struct Credential {
    pub leaf: Certificate,
    /// The other certificates that came with it.
    pub others: Vec<Certificate>,
    pub key: PrivateKey,
}

impl PrivateKey {
    pub fn generate() -> Result<Self> {
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &SystemRandom::new())
            .map_err(|_| anyhow!("cannot generate a key"))?;
        Self::from_der(PrivatePkcs8KeyDer::from(pkcs8.as_ref().to_vec()).into())
    }

    pub fn from_pem(text: &[u8]) -> Result<Self> {
        Self::from_der(pem::private_key(text)?)
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::from_pem(&files::read(path)?).with_context(|| path.display().to_string())
    }

    fn from_der(der: PrivateKeyDer<'static>) -> Result<Self> {
        let signer = provider().key_provider.load_private_key(der.clone_key()).map_err(|_| {
            anyhow!("the private key is damaged, or is not RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519")
        })?;
        Ok(Self { der, signer })
    }

    pub fn der(&self) -> &PrivateKeyDer<'static> {
        &self.der
    }

    /// The public key in PKIX form.
    pub fn public_key(&self) -> Vec<u8> {
        self.signer.public_key().map(|key| key.to_vec()).unwrap_or_default()
    }

    pub fn to_pem(&self) -> Result<Zeroizing<String>> {
        let label = match self.der {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        pem::encode(label, self.der.secret_der()).map(Zeroizing::new)
    }
}

impl Clone for PrivateKey {
    fn clone(&self) -> Self {
        Self { der: self.der.clone_key(), signer: self.signer.clone() }
    }
}

impl Drop for PrivateKey {
    fn drop(&mut self) {
        self.der.zeroize();
    }
}

impl Credential {
    /// The leaf is the certificate that matches the key, in any position. If several do, it is the one that lasts longest.
    pub fn new(certificates: Vec<Certificate>, key: PrivateKey) -> Result<Self> {
        let public_key = key.public_key();
        let (own, others): (Vec<_>, _) = certificates.into_iter().partition(|it| it.public_key() == public_key);
        let leaf = own.into_iter().max_by_key(Certificate::not_after);
        Ok(Self { leaf: leaf.context("the private key does not match the certificate")?, others, key })
    }

    /// The two paths may be one file.
    pub fn read(certificate: &Path, key: &Path) -> Result<Self> {
        Self::new(pem::read_certificates(certificate)?, PrivateKey::read(key)?)
            .with_context(|| format!("{} and {}", certificate.display(), key.display()))
    }

    /// Like [`Self::read`], and fails on what every TLS peer would refuse.
    pub fn read_for_tls(certificate: &Path, key: &Path) -> Result<Self> {
        let credential = Self::read(certificate, key)?;
        credential.check_usable_for_tls().with_context(|| certificate.display().to_string())?;
        Ok(credential)
    }

    pub fn check_usable_for_tls(&self) -> Result<()> {
        self.leaf.check_usable_as_leaf()?;
        self.leaf.check_not_expired(SystemTime::now())?;
        self.certified_key().keys_match().context("the certificate cannot be used for TLS")
    }

    pub fn chain(&self) -> impl Iterator<Item = &Certificate> {
        std::iter::once(&self.leaf).chain(&self.others)
    }

    pub fn certified_key(&self) -> CertifiedKey {
        CertifiedKey::new(self.chain().map(|it| it.der().clone()).collect(), self.key.signer.clone())
    }
}
