//! A key that the machine makes itself and keeps on its disk, for machines with no TPM and no cloud.
//!
//! The node signs the server's challenge. Its identity is the hash of the public key, which an operator has to enrol.

mod node;
mod proof;
mod server;

use anyhow::ensure;

pub use node::KEY_FILE;

use crate::identity::source::{Naming, ProofKind, Source, WhenCopied};

pub const SOURCE: Source = Source {
    name: proof::SOURCE_NAME,
    naming: Naming::Server,
    id_is_key_hash: true,
    is_cloud: false,
    when_copied: WhenCopied::KeyOnDisk,
    check: |settings| {
        ensure!(settings.has_machines_file, "--authorizer=key needs --machines, the file of enrolled machines");
        Ok(ProofKind::Fresh)
    },
    prover: |settings| Ok(Box::new(node::KeyProver::new(settings))),
    authorizer: |settings| Ok(Box::new(server::KeyAuthorizer { cluster_name: settings.cluster_name.clone() })),
};
