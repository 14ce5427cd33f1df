//! What a node sends, and what its machine is called.

use serde::{Deserialize, Serialize};

use crate::protocol::Identity;

pub const SOURCE_NAME: &str = "azure";

#[derive(Deserialize, Serialize)]
pub struct Proof {
    /// The attested document's `signature`, in base64.
    #[serde(rename = "Document")]
    pub document: String,
    /// This is not signed. It only says where to look for the machine with the signed `vmId`.
    #[serde(rename = "ResourceID")]
    pub resource_id: String,
}

pub fn identity(vm_id: &str) -> Identity {
    Identity::new(SOURCE_NAME, vm_id)
}
