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

pub(super) use node::TpmProver;
pub(super) use public::SOURCE_NAME;
pub(super) use server::TpmAuthorizer;
