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
mod resources;
mod scope;
mod server;
mod settings;

pub use login::IdentityOrigin;
pub use settings::{AzureSettings, NamedBy, parse_subscription};

pub(super) use document::SOURCE_NAME;
pub(super) use metadata::AzureMetadata;
pub(super) use server::AzureAuthorizer;
