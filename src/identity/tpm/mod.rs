//! TPM 2.0 credential activation: the server encrypts a secret to an enrolled endorsement key,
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

use anyhow::anyhow;

use super::{Naming, Source};
use crate::base::retry::AttemptError;

pub const SOURCE: Source = Source {
    name: "tpm",
    naming: Naming::Server,
    id_is_key_hash: true,
    verifier: |settings| Ok(Box::new(node::OwnTpm::new(settings))),
    authorizer: |settings| {
        if !settings.has_machines_file {
            let error = anyhow!("--authorizer=tpm needs --machines, the file of enrolled machines");
            return Err(AttemptError::Stop(error));
        }
        Ok(Box::new(server::EnrolledTpms))
    },
};
