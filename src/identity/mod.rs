//! How a machine proves who it is.
//!
//! Each source is one module that holds the node's half, the server's half and its settings. To add
//! one, write its [`Source`] and list it in [`SOURCES`]. Its flags, if it has any, go in `cli/server.rs`.

mod alwaysallow;
pub mod aws;
pub mod azure;
pub mod cloud;
mod enrolled;
pub mod gcp;
pub mod hardware;
pub mod key;
mod machine;
mod nonce;
mod settings;
mod source;
pub mod tpm;
mod x509;

use std::str::FromStr;

use anyhow::{Context, Result, ensure};

pub use machine::{Enrolment, Machine, Ownership, ProviderId, Role};
pub use settings::{NodeSettings, ServerSettings};
pub use source::{
    Authorizer, Challenge, ClientCertificate, CloudRecord, JoinRequest, Naming, ProofKind, Prover, Source, WhenCopied,
    Whereabouts,
};

use crate::base::text::excerpt;
use crate::inventory::is_key_hash;
use crate::protocol::Identity;

pub const SOURCES: &[&Source] =
    &[&aws::SOURCE, &azure::SOURCE, &gcp::SOURCE, &key::SOURCE, &tpm::SOURCE, &x509::SOURCE, &alwaysallow::SOURCE];

/// Whether one of the sources could give a machine this identity.
pub fn check_identity(identity: &Identity) -> Result<()> {
    let (shown, id) = (|| excerpt(identity.as_str()), identity.id());
    let source = identity.source().parse::<&Source>().ok();
    let source = source.with_context(|| format!("{:?} is not an identity such as tpm:HASH or aws:i-0abc", shown()))?;
    ensure!(!source.id_is_key_hash || is_key_hash(id), "{:?} must have 64 hex digits after the colon", shown());
    Ok(())
}

impl FromStr for &'static Source {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = SOURCES.iter().copied().find(|source| source.name.eq_ignore_ascii_case(name.trim()));
        found.with_context(|| {
            let known: Vec<_> = SOURCES.iter().map(|source| source.name).collect();
            format!("{name:?} is not one of {}", known.join(", "))
        })
    }
}
