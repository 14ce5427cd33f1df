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

pub use login::Origin;
pub use settings::{NamedBy, Settings, parse_subscription};

use crate::identity::source::{Naming, ProofKind, Source, WhenCopied};

pub const SOURCE: Source = Source {
    name: document::SOURCE_NAME,
    naming: Naming::Server,
    id_is_key_hash: false,
    is_cloud: true,
    when_copied: WhenCopied::OtherIdentity,
    check: |_| Ok(ProofKind::Fresh),
    prover: |settings| Ok(Box::new(metadata::Metadata::new(settings.metadata_url.as_ref())?)),
    authorizer: |settings| Ok(Box::new(server::AzureAuthorizer::new(settings)?)),
};
