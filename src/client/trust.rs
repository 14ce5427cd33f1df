//! The client's certificates, read afresh for each round.

use std::time::SystemTime;

use anyhow::{Context, Result};

use super::Config;
use crate::base::failure::{Failure, FailureKind};
use crate::base::files;
use crate::net::Trust;
use crate::pki::{Certificate, Credential, pem};

pub struct TlsFiles {
    server_roots: Vec<Certificate>,
    credential: Option<Credential>,
    pub api_roots: Vec<Certificate>,
}

impl TlsFiles {
    /// A file that is not there yet is worth waiting for. One that is wrong is not.
    pub fn read(config: &Config) -> Result<Self, Failure> {
        let read = || -> Result<Self> {
            let pair = config.identity.certificate.as_deref().zip(config.private_key.as_deref());
            Ok(Self {
                server_roots: pem::read_certificates(&config.server_ca)?,
                credential: pair.map(|(certificate, key)| Credential::read_for_tls(certificate, key)).transpose()?,
                api_roots: pem::read_certificates(&config.api_ca)?,
            })
        };
        read().map_err(|error| {
            if files::is_missing(&error) { FailureKind::GaveUp } else { FailureKind::WrongConfiguration }.because(error)
        })
    }

    /// Catches a clock that is behind before any peer has to.
    pub fn check_clock(&self, config: &Config) -> Result<()> {
        let own = self.credential.as_ref().map(|credential| &credential.leaf).zip(config.identity.certificate.as_ref());
        let oldest_root = self.server_roots.iter().min_by_key(|root| root.not_before()).zip(Some(&config.server_ca));
        own.into_iter().chain(oldest_root).try_for_each(|(certificate, path)| {
            certificate.check_started(SystemTime::now()).with_context(|| format!("{} is not valid yet", path.display()))
        })
    }

    pub fn for_server(&self) -> Trust<'_> {
        Trust { roots: Some(&self.server_roots), credential: self.credential.as_ref() }
    }
}
