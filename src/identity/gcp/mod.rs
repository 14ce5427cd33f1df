//! Google Cloud: an instance identity token made out to the server's nonce, then `instances.get`.

mod compute;
mod keys;
mod membership;
mod metadata;
mod node;
mod server;
pub mod token;

pub use server::{NamedBy, Settings, parse_project};

use crate::identity::source::{Naming, ProofKind, Source, WhenCopied};

pub const SOURCE: Source = Source {
    name: token::SOURCE_NAME,
    naming: Naming::Server,
    id_is_key_hash: false,
    is_cloud: true,
    when_copied: WhenCopied::OtherIdentity,
    check: |_| Ok(ProofKind::Fresh),
    prover: |settings| Ok(Box::new(metadata::Metadata::new(settings.metadata_url.as_ref())?)),
    authorizer: |settings| Ok(Box::new(server::GcpAuthorizer::new(settings)?)),
};
