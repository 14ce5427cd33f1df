//! What a joined node notes on its own Node, so that an operator can see how far a rotation has come.

use serde::{Deserialize, Serialize};

/// It is written with kubelet's credential, so it is the node's word: it is shown, and never trusted.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    /// The client's version.
    pub version: String,
    /// The CAs in kubelet's kubeconfig, each as `sha256:HASH` of its public key.
    pub cluster_cas: Vec<String>,
    /// When the certificate that the client presents to our server expires, in RFC 3339. `None` if it has none.
    pub client_certificate_expires: Option<String>,
    /// When the last certificate in the node's copy of our CA expires, in RFC 3339. `None` if that does not load.
    pub ca_expires: Option<String>,
}

impl NodeReport {
    /// The annotation that holds the report as JSON. A kubelet may not write annotations under `node-authorizer/`, so
    /// this has another prefix.
    pub const ANNOTATION: &str = "node-authorizer-client/report";
}
