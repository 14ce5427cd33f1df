//! TPM 2.0 credential activation: the server encrypts a secret to the node's endorsement key,
//! and only the TPM that holds that key can recover it.

mod commands;
pub mod credential;
mod fault;
mod link;
pub mod messages;
mod node;
pub mod public;
mod server;
pub mod wire;

use anyhow::ensure;

use crate::identity::source::{Naming, ProofKind, Source, WhenCopied};

pub const SOURCE: Source = Source {
    name: public::SOURCE_NAME,
    naming: Naming::Server,
    id_is_key_hash: true,
    is_cloud: false,
    when_copied: WhenCopied::MayShareTpm,
    check: |settings| {
        ensure!(settings.has_machines_file, "--authorizer=tpm needs --machines, the file of enrolled machines");
        Ok(ProofKind::Fresh)
    },
    prover: |settings| Ok(Box::new(node::TpmProver::new(settings))),
    authorizer: |_| Ok(Box::new(server::TpmAuthorizer)),
};
