//! The client's own certificate files, read afresh for each round.

use std::time::SystemTime;

use anyhow::{Context, Result};

use super::config::Config;
use crate::base::failure::{Failure, FailureKind};
use crate::base::files::{self, TIME_TO_BE_WRITTEN};
use crate::base::time::Deadline;
use crate::net::Trust;
use crate::pki::{Certificate, Credential, pem};

pub struct TlsFiles {
    pub server_roots: Vec<Certificate>,
    credential: Option<Credential>,
    /// `None` if the cluster's CA comes from the server.
    pub api_roots: Option<Vec<Certificate>>,
}

/// Reads the files for one round after another.
#[derive(Default)]
pub struct Reader {
    was_missing: bool,
    being_written_until: Option<Deadline>,
}

impl Reader {
    /// A file that was missing in the last round may be half written now, so it gets a moment to become valid.
    pub fn read(&mut self, config: &Config) -> Result<TlsFiles, Failure> {
        TlsFiles::read(config).map_err(|failure| {
            if std::mem::replace(&mut self.was_missing, failure.kind == FailureKind::GaveUp) {
                self.being_written_until = Some(Deadline::after(TIME_TO_BE_WRITTEN));
            }
            let may_be_half_written = self.being_written_until.is_some_and(|until| !until.passed());
            if may_be_half_written { FailureKind::GaveUp.because(failure.error) } else { failure }
        })
    }
}

impl TlsFiles {
    /// A file that is not there yet is worth waiting for. One that is wrong is not.
    pub fn read(config: &Config) -> Result<Self, Failure> {
        let read = || -> Result<Self> {
            let pair = config.identity.certificate.as_deref().zip(config.private_key.as_deref());
            Ok(Self {
                server_roots: pem::read_certificates(&config.server_ca)?,
                credential: pair.map(|(certificate, key)| Credential::read_for_tls(certificate, key)).transpose()?,
                api_roots: api_roots(config)?,
            })
        };
        read().map_err(|error| {
            if files::is_missing(&error) { FailureKind::GaveUp } else { FailureKind::WrongConfiguration }.because(error)
        })
    }

    /// Notices a clock that is behind, which a failed handshake would explain less clearly.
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

/// The cluster's CA, if the node sets it itself.
pub fn api_roots(config: &Config) -> Result<Option<Vec<Certificate>>> {
    config.api_ca.as_deref().map(pem::read_certificates).transpose()
}
