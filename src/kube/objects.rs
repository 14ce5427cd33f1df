//! The parts of Kubernetes objects that we read.

use std::collections::BTreeMap;

use serde::Deserialize;

/// A Node with one of these labels is a master, whatever the value.
pub const CONTROL_PLANE_LABELS: [&str; 3] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master", "node-role.kubernetes.io/etcd"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub resource_version: String,
    pub creation_timestamp: Option<String>,
    pub labels: BTreeMap<String, String>,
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
        CONTROL_PLANE_LABELS.iter().any(|label| self.metadata.labels.contains_key(*label))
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
    pub certificate: Option<serde::de::IgnoredAny>,
}
