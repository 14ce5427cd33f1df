//! What the client and the server say to each other.

mod node_name;
mod reason;
mod token;

use serde::{Deserialize, Serialize};

pub use node_name::NodeName;
pub use reason::{Reason, Refusal};
pub use token::{Token, TokenId};

pub const AUTHORIZE_PATH: &str = "/authorize/";
/// A path of its own, because a server that ignored a flag in the query would mint a token.
pub const DRY_RUN_PATH: &str = "/dry-run/";
pub const CHALLENGE_PATH: &str = "/challenge";
pub const REQUEST_ID_HEADER: &str = "X-Request-Id";
pub const DEFAULT_CLIENT_COMMON_NAME: &str = "node-authorizer-client";
pub const SERVER_COMMON_NAME: &str = "node-authorizer";

/// The body of every answer to a node, in the original's shape.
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
    /// The original echoed the proof here. It stays empty.
    #[serde(skip_deserializing)]
    pub request: String,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct RegistrationStatus {
    pub allowed: bool,
    pub token: String,
    /// `code: sentence`
    pub reason: String,
}
