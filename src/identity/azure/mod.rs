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

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Naming, Source};

pub const SOURCE: Source = Source {
    name: "azure",
    naming: Naming::Server,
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

/// The text at a path such as `spec.clientID`. Null and empty count as absent, as they do in Go.
fn optional<'a>(object: &'a Value, path: &str) -> Result<Option<&'a str>> {
    match path.split('.').fold(object, |parent, name| &parent[name]) {
        Value::Null => Ok(None),
        value => {
            let text = value.as_str().with_context(|| format!("{path} must be a string"))?;
            Ok(Some(text.trim()).filter(|text| !text.is_empty()))
        }
    }
}

fn required<'a>(object: &'a Value, path: &str) -> Result<&'a str> {
    optional(object, path)?.with_context(|| format!("{path} is missing"))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
