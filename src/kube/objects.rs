//! The parts of Kubernetes objects that we read.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::time::SystemTime;

use serde::Deserialize;
use serde::de::{DeserializeOwned, Deserializer, IgnoredAny, MapAccess, Visitor};

pub const NODES: &str = "/api/v1/nodes";
pub const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
pub const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
pub const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";

/// A Node with one of these labels is a master, whatever the value.
pub const CONTROL_PLANE_LABELS: [&str; 3] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master", "node-role.kubernetes.io/etcd"];

/// Longer than any text that a well-behaved node writes.
pub const LONGEST_TEXT: usize = 20 << 10;

/// What can be watched.
pub trait Object: DeserializeOwned {
    /// Longer strings are cut to this many characters.
    const LONGEST_TEXT: usize = LONGEST_TEXT;

    fn resource_version(&self) -> &str;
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
    pub reason: String,
    pub message: String,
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

    /// `Ready=False` comes from a running kubelet too. Only `Unknown` says that it has gone.
    pub fn has_live_kubelet(&self) -> bool {
        self.status.conditions.iter().any(|condition| condition.kind == "Ready" && condition.status != "Unknown")
    }

    /// A minute after a Node is made without a kubelet, Kubernetes gives it a condition that says so.
    pub fn has_ever_reported(&self) -> bool {
        let is_reported =
            |condition: &Condition| condition.kind == "Ready" && condition.reason != "NodeStatusNeverUpdated";
        self.status.conditions.iter().any(is_reported)
    }
}

impl NodeStatus {
    pub fn ip_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses
            .iter()
            .filter_map(|entry| entry.address.parse().ok())
            .map(|address: IpAddr| address.to_canonical())
    }
}

/// A Node with all of its labels and annotations. The status is empty if only metadata was asked for.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct LabelledNode {
    pub metadata: LabelledMetadata,
    pub status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct LabelledMetadata {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
}

impl LabelledNode {
    pub fn is_control_plane(&self) -> bool {
        CONTROL_PLANE_LABELS.iter().any(|label| self.metadata.labels.contains_key(*label))
    }
}

impl Object for LabelledNode {
    fn resource_version(&self) -> &str {
        &self.metadata.resource_version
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

impl Csr {
    pub fn has_condition(&self, kind: &str) -> bool {
        self.status.conditions.iter().any(|condition| condition.kind == kind)
    }

    pub fn is_pending(&self) -> bool {
        !["Approved", "Denied", "Failed"].iter().any(|kind| self.has_condition(kind))
    }

    pub fn created(&self) -> Option<SystemTime> {
        humantime::parse_rfc3339(self.metadata.creation_timestamp.as_ref()?).ok()
    }
}

impl Object for Node {
    fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }
}

impl Object for Csr {
    fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }
}

/// This keeps none of the labels, because whoever makes a CSR can give it a hundred thousand.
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
