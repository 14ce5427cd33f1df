//! The parts of Kubernetes objects that we read.

use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, IgnoredAny, MapAccess, Visitor};

/// A Node with one of these labels is a master, whatever the value.
pub const CONTROL_PLANE_LABELS: [&str; 3] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master", "node-role.kubernetes.io/etcd"];

pub trait Object: DeserializeOwned {
    fn metadata(&self) -> &Metadata;
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub resource_version: String,
    pub creation_timestamp: Option<String>,
    #[serde(rename = "labels", deserialize_with = "has_control_plane_label")]
    is_control_plane: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "providerID")]
    pub provider_id: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub conditions: Vec<Condition>,
    pub addresses: Vec<NodeAddress>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeAddress {
    #[serde(rename = "type")]
    pub kind: String,
    pub address: String,
}

impl Node {
    pub fn is_control_plane(&self) -> bool {
        self.metadata.is_control_plane
    }

    /// `Ready=False` still comes from a running kubelet. Only `Unknown` says that it has gone.
    pub fn kubelet_is_gone(&self) -> bool {
        self.status.conditions.iter().any(|condition| condition.kind == "Ready" && condition.status == "Unknown")
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Csr {
    pub metadata: Metadata,
    pub spec: CsrSpec,
    pub status: CsrStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsrSpec {
    /// PEM in base64.
    pub request: String,
    pub signer_name: String,
    pub usages: Vec<String>,
    /// The API server sets this and the groups, so nobody can forge them.
    pub username: String,
    pub groups: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CsrStatus {
    pub conditions: Vec<Condition>,
    pub certificate: Option<IgnoredAny>,
}

impl Object for Node {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }
}

impl Object for Csr {
    fn metadata(&self) -> &Metadata {
        &self.metadata
    }
}

/// Keeps no label, because whoever makes a CSR can give it a hundred thousand.
fn has_control_plane_label<'de, D: Deserializer<'de>>(labels: D) -> Result<bool, D::Error> {
    struct Labels;

    impl<'de> Visitor<'de> for Labels {
        type Value = bool;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("labels")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut labels: A) -> Result<bool, A::Error> {
            let mut found = false;
            while let Some((key, IgnoredAny)) = labels.next_entry::<String, _>()? {
                found |= CONTROL_PLANE_LABELS.contains(&key.as_str());
            }
            Ok(found)
        }
    }

    labels.deserialize_map(Labels)
}
