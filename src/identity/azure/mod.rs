//! Azure: the metadata service's attested document, and then a look-up in Resource Manager.

mod arm;
pub mod chain;
pub mod document;
pub mod environment;
pub mod issuers;
mod login;
mod metadata;
mod node;
mod resource_id;
mod server;

use crate::base::json::{items, optional, required};
use serde::{Deserialize, Serialize};

use super::{Naming, Source};

pub const SOURCE: Source = Source {
    name: "azure",
    naming: Naming::Server,
    id_is_key_hash: false,
    verifier: |settings| Ok(Box::new(node::AzureVerifier::new(settings)?)),
    authorizer: |settings| Ok(Box::new(server::AzureAuthorizer::new(settings)?)),
};

/// What a node sends.
#[derive(Deserialize, Serialize)]
struct Proof {
    /// The attested document's `signature`, in base64.
    #[serde(rename = "Document")]
    document: String,
    /// Not signed: it only says where to look for the signed `vmId`.
    #[serde(rename = "ResourceID")]
    resource_id: String,
}
