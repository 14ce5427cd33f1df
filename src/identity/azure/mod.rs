//! Azure: the metadata service's attested document, and then a look-up in Resource Manager.

mod arm;
pub mod chain;
pub mod document;
pub mod environment;
pub mod issuers;
mod login;
mod metadata;
mod node;
mod recent;
mod resource_id;
mod scope;
mod server;
mod settings;

use crate::identity::source::{Naming, ProofKind, Source};

pub const SOURCE: Source = Source {
    name: document::SOURCE_NAME,
    naming: Naming::Server,
    id_is_key_hash: false,
    is_cloud: true,
    flags: settings::FLAGS,
    features: &[],
    check: |settings| settings::Settings::read(settings).map(|_| ProofKind::Fresh),
    prover: |settings| Ok(Box::new(metadata::Metadata::new(settings.metadata_url.as_ref())?)),
    authorizer: |settings| Ok(Box::new(server::AzureAuthorizer::new(settings)?)),
};
