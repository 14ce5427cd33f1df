//! A key that the machine makes itself and keeps on its disk, for machines with no TPM and no cloud.
//!
//! The node signs the server's challenge. Its identity is the hash of the public key, which an operator has to enrol.

mod node;
mod proof;
mod server;

pub use node::KEY_FILE;

pub(super) use node::KeyProver;
pub(super) use proof::SOURCE_NAME;
pub(super) use server::KeyAuthorizer;
