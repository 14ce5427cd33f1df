//! The Events that the server publishes for administrators, one for each machine that was refused.

use std::net::IpAddr;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::NAME;
use crate::protocol::{Identity, NodeName, Reason};

/// The label on the tokens and Events that the server makes.
pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "node-authorizer");

pub const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";

/// Each replica publishes at most this many Events in a period, because anybody can cause one by claiming a TPM's key.
pub const MAX_EVENTS_PER_PERIOD: usize = 50;
pub const EVENT_PERIOD: Duration = Duration::from_secs(600);
pub const EVENTS: &str = "/api/v1/namespaces/kube-system/events";
/// The query that lists the server's refusals among [`EVENTS`].
pub const REFUSALS_QUERY: &str = "labelSelector=app.kubernetes.io%2Fmanaged-by%3Dnode-authorizer";

/// A machine that asked to join and was refused.
#[derive(Clone, Debug, PartialEq)]
pub struct Refused {
    /// Anybody can claim a TPM's key, so this may be no more than a claim.
    pub machine: Identity,
    /// The name that the machine proved or asked for. A TPM that is not enrolled has none.
    pub name: Option<NodeName>,
    pub address: IpAddr,
    pub reason: Reason,
    /// Untrusted text.
    pub message: String,
    /// In RFC 3339, so later times sort later. Untrusted text.
    pub time: String,
}

/// An Event as it is listed. Any node can write one, so nothing in it is trusted.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RefusalEvent {
    metadata: Annotated,
    message: String,
    last_timestamp: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotated {
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotations {
    #[serde(rename = "node-authorizer/machine")]
    machine: String,
    #[serde(rename = "node-authorizer/name")]
    name: String,
    #[serde(rename = "node-authorizer/address")]
    address: String,
    #[serde(rename = "node-authorizer/reason")]
    reason: String,
}

impl Refused {
    pub fn to_event(&self, event_name: &str, is_warning: bool) -> Value {
        let annotations = json!({
            "node-authorizer/machine": self.machine.as_str(),
            "node-authorizer/name": self.name.as_ref().map_or("", NodeName::as_str),
            "node-authorizer/address": self.address.to_string(),
            "node-authorizer/reason": self.reason.code(),
        });
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "namespace": "kube-system", "name": NAME});
        json!({
            "metadata": {"name": event_name, "labels": {MANAGED_BY.0: MANAGED_BY.1}, "annotations": annotations},
            "involvedObject": account,
            "source": {"component": NAME},
            "type": if is_warning { "Warning" } else { "Normal" },
            "reason": "JoinRefused", "message": self.message,
            "count": 1, "firstTimestamp": self.time, "lastTimestamp": self.time,
        })
    }

    /// `None` for an Event that is not one of the server's refusals.
    pub fn from_event(event: RefusalEvent) -> Option<Self> {
        let Annotations { machine, name, address, reason } = event.metadata.annotations;
        Some(Self {
            machine: machine.parse().ok()?,
            name: name.parse().ok(),
            address: address.parse().ok()?,
            reason: Reason::from_code(&reason)?,
            message: event.message,
            time: event.last_timestamp?,
        })
    }
}
