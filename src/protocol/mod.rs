//! What the client and the server say to each other.

mod ban;
pub mod binding;
pub mod claims;
mod identity;
mod node_name;
mod node_report;
mod reason;
mod token;

use serde::{Deserialize, Serialize};

pub use ban::Ban;
pub use claims::Claims;
pub use identity::{Identity, IdentityKey};
pub use node_name::NodeName;
pub use node_report::NodeReport;
pub use reason::{Reason, Refusal};
pub use token::{Token, TokenId};

pub const AUTHORIZE_PATH: &str = "/authorize/";
/// A dry run has a path of its own, because an older server would ignore a flag in the query and issue a real token.
pub const DRY_RUN_PATH: &str = "/dry-run/";
pub const CHALLENGE_PATH: &str = "/challenge";
/// Answers with a [`ClusterInfo`].
pub const CLUSTER_PATH: &str = "/cluster";
pub const REQUEST_ID_HEADER: &str = "X-Request-Id";
/// Names the source that the client uses. A client that does not send it gets the first source in the
/// server's `--authorizer`.
pub const SOURCE_HEADER: &str = "X-Authorizer";
/// Tells the server that a challenge is for a dry run, so that it does not count a refusal as a failed join.
pub const DRY_RUN_HEADER: &str = "X-Dry-Run";
/// The container runtime's socket, which the server then notes on the Node as `kubeadm join` does.
pub const CRI_SOCKET_HEADER: &str = "X-Cri-Socket";
/// The socket's URL must fit, in hex, into one group of the token. That is how every replica learns it.
pub const MAX_CRI_SOCKET_BYTES: usize = 110;
pub const DEFAULT_CLIENT_COMMON_NAME: &str = "node-authorizer-client";
pub const SERVER_COMMON_NAME: &str = "node-authorizer";

/// The body of every answer to a node, in the shape that kOps' node-authorizer gave it.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodeRegistration {
    #[serde(default)]
    pub spec: RegistrationSpec,
    pub status: RegistrationStatus,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct RegistrationSpec {
    /// The name granted.
    pub node_name: String,
    pub remote_addr: String,
    /// kOps' node-authorizer echoed the proof here. Ours leaves it empty.
    #[serde(skip_deserializing)]
    pub request: String,
    /// What kubelet is to register with, each as `KEY[=VALUE]:EFFECT`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub taints: Vec<String>,
    /// For kubelet's `--provider-id`, where the cloud controller could not find the machine without it.
    #[serde(rename = "ProviderID", skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct RegistrationStatus {
    pub allowed: bool,
    pub token: String,
    /// `code: sentence`
    pub reason: String,
}

/// Where the cluster is, for a node that follows the server.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ClusterInfo {
    /// The API server's URL.
    pub server: String,
    /// The CA bundle, in PEM.
    pub certificate_authority: String,
}
