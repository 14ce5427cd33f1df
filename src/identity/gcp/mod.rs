//! Google Cloud: an instance identity token made out to the server's nonce, then `instances.get`.

mod abridge;
mod compute;
mod endpoints;
mod keys;
mod membership;
mod metadata;
mod node;
mod server;
pub mod token;

use super::{Naming, Source};

pub const SOURCE: Source = Source {
    name: "gcp",
    naming: Naming::Server,
    id_is_key_hash: false,
    verifier: |settings| Ok(Box::new(node::OwnInstance::new(settings)?)),
    authorizer: |settings| Ok(Box::new(server::Project::new(settings)?)),
};
