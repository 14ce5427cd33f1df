//! Google Cloud: an instance identity token made out to the server's nonce, then `instances.get`.

mod compute;
mod keys;
mod membership;
mod metadata;
mod node;
mod server;
mod settings;
pub mod token;

use crate::identity::source::{Naming, ProofKind, Source};

pub const SOURCE: Source = Source {
    name: token::SOURCE_NAME,
    naming: Naming::Server,
    id_is_key_hash: false,
    is_cloud: true,
    flags: settings::FLAGS,
    features: &[],
    check: |settings| settings::Settings::read(settings).map(|_| ProofKind::Fresh),
    prover: |settings| Ok(Box::new(metadata::Metadata::new(settings.metadata_url.as_ref())?)),
    authorizer: |settings| Ok(Box::new(server::GcpAuthorizer::new(settings)?)),
};
