//! What the server keeps in the cluster, for other replicas and for administrators to read: the marks on a
//! Node, the shut-out list, and an Event for each machine that was refused.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::objects::{Metadata, Object};
use crate::protocol::binding::Holder;
use crate::protocol::{Ban, Identity, IdentityKey, NodeName, Reason};

/// The label on the tokens and Events that the server makes.
pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "node-authorizer");

/// A Node has one such label, ending in an [`IdentityKey`], for each machine that was admitted under its name.
/// Kubernetes keeps a kubelet from touching labels under `node-restriction.kubernetes.io`.
pub const MARK_LABEL: &str = "machine.node-restriction.kubernetes.io/";
/// Each mark has such an annotation, with the identity in full. A label is too short for it.
pub const MARK_ANNOTATION: &str = "node-authorizer/machine-";
/// The labels that the server has set from the machines file, as `KEY=VALUE,KEY=VALUE`.
pub const LABELS_ANNOTATION: &str = "node-authorizer/labels";
pub const CRI_SOCKET_ANNOTATION: &str = "kubeadm.alpha.kubernetes.io/cri-socket";

pub const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
/// The ClusterRoleBinding whose subjects are the shut-out list.
pub const SHUT_OUT: &str = "node-authorizer-shut-out";
const NODE_USER: &str = "system:node:";
const NOTE_USER: &str = "node-authorizer:";

/// Each replica publishes at most this many Events in a period, because anybody can cause one by claiming a TPM's key.
pub const MAX_EVENTS_PER_PERIOD: usize = 50;
pub const EVENT_PERIOD: std::time::Duration = std::time::Duration::from_secs(600);
pub const EVENTS: &str = "/api/v1/namespaces/kube-system/events";
/// The query that lists the server's refusals among [`EVENTS`].
pub const REFUSALS_QUERY: &str = "labelSelector=app.kubernetes.io%2Fmanaged-by%3Dnode-authorizer";

/// The machines that a Node with these labels and annotations is marked with.
pub fn marks(labels: &BTreeMap<String, String>, annotations: &BTreeMap<String, String>) -> Vec<Holder> {
    let keys = labels.keys().filter_map(|label| IdentityKey::from_hex(label.strip_prefix(MARK_LABEL)?));
    let identity = |key| annotations.get(&format!("{MARK_ANNOTATION}{key}"))?.parse().ok();
    keys.map(|key| Holder::new(key, identity(key))).collect()
}

/// One name that is shut out, and the ban that it is shut out for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShutOut {
    pub name: NodeName,
    pub ban: Ban,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShutOutState {
    Held,
    /// Still in force, but a replica has proposed to lift it. Any replica that still has the ban objects.
    Lifting,
}

/// The binding's subjects. `system:node:NAME` is what Kubernetes enforces. Beside it stands a note,
/// `node-authorizer:STATE:NAME:BAN`, which is nobody's user name. It remembers the ban once the Node is gone.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "RoleBinding")]
pub struct ShutOutList {
    pub resource_version: String,
    pub entries: BTreeMap<ShutOut, ShutOutState>,
    /// What an administrator has added by hand. The server leaves it alone.
    others: Vec<Subject>,
}

#[derive(Deserialize)]
struct RoleBinding {
    metadata: Metadata,
    #[serde(default)]
    subjects: Vec<Subject>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
struct Subject {
    kind: String,
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
}

impl ShutOutList {
    /// Every name that is shut out, those added by hand included.
    pub fn names(&self) -> BTreeSet<NodeName> {
        let by_hand = self.others.iter().filter_map(Subject::node);
        self.entries.keys().map(|entry| entry.name.clone()).chain(by_hand).collect()
    }

    pub fn has(&self, name: &NodeName) -> bool {
        self.bans_of(name).next().is_some() || self.others.iter().any(|other| other.node().as_ref() == Some(name))
    }

    pub fn bans_of(&self, name: &NodeName) -> impl Iterator<Item = &Ban> {
        self.entries.keys().filter(move |entry| entry.name == *name).map(|entry| &entry.ban)
    }

    /// A merge patch that stores this list, unless somebody else has changed it since it was read.
    pub fn to_patch(&self) -> Value {
        let user = |name| Subject { kind: "User".to_owned(), name, namespace: None };
        let mut subjects = self.others.clone();
        let mut previous = None;
        for (ShutOut { name, ban }, state) in &self.entries {
            if previous.replace(name) != Some(name) {
                subjects.push(user(format!("{NODE_USER}{name}")));
            }
            let state = if *state == ShutOutState::Held { "held" } else { "lifting" };
            subjects.push(user(format!("{NOTE_USER}{state}:{name}:{ban}")));
        }
        json!({"metadata": {"resourceVersion": self.resource_version}, "subjects": subjects})
    }
}

impl From<RoleBinding> for ShutOutList {
    fn from(RoleBinding { metadata, mut subjects }: RoleBinding) -> Self {
        // A note whose node was taken off the list by hand enforces nothing, so it does not count.
        let enforced: BTreeSet<_> = subjects.iter().filter_map(Subject::node).collect();
        let notes = subjects.iter().filter_map(Subject::note);
        let entries: BTreeMap<_, _> = notes.filter(|(entry, _)| enforced.contains(&entry.name)).collect();
        let noted: BTreeSet<_> = entries.keys().map(|entry| entry.name.clone()).collect();
        subjects.retain(|subject| subject.note().is_none() && subject.node().is_none_or(|name| !noted.contains(&name)));
        Self { resource_version: metadata.resource_version, entries, others: subjects }
    }
}

impl Object for ShutOutList {
    fn resource_version(&self) -> &str {
        &self.resource_version
    }
}

impl Subject {
    fn node(&self) -> Option<NodeName> {
        self.name.strip_prefix(NODE_USER).filter(|_| self.kind == "User")?.parse().ok()
    }

    fn note(&self) -> Option<(ShutOut, ShutOutState)> {
        let (state, rest) = self.name.strip_prefix(NOTE_USER)?.split_once(':')?;
        let (name, ban) = rest.split_once(':')?;
        let state = if state == "lifting" { ShutOutState::Lifting } else { ShutOutState::Held };
        Some((ShutOut { name: name.parse().ok()?, ban: ban.parse().ok()? }, state))
    }
}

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
    annotations: BTreeMap<String, String>,
}

impl Refused {
    pub fn to_event(&self, event_name: &str, is_warning: bool) -> Value {
        let annotations = json!({
            "node-authorizer/machine": self.machine.as_str(),
            "node-authorizer/name": self.name.as_ref().map_or("", NodeName::as_str),
            "node-authorizer/address": self.address.to_string(),
            "node-authorizer/reason": self.reason.code(),
        });
        json!({
                   "metadata": {"name": event_name, "labels": {MANAGED_BY.0: MANAGED_BY.1}, "annotations": annotations},
                   "involvedObject": {
                       "apiVersion": "v1", "kind": "ServiceAccount", "namespace": "kube-system", "name": "node-authorizer",
                   },
                   "source": {"component": "node-authorizer"},
                   "type": if is_warning { "Warning" } else { "Normal" },
        "reason": "JoinRefused", "message": self.message,
                   "count": 1, "firstTimestamp": self.time, "lastTimestamp": self.time,
               })
    }

    /// `None` for an Event that is not one of the server's refusals.
    pub fn from_event(event: RefusalEvent) -> Option<Self> {
        let field = |name: &str| event.metadata.annotations.get(&format!("node-authorizer/{name}"));
        Some(Self {
            machine: field("machine")?.parse().ok()?,
            name: field("name")?.parse().ok(),
            address: field("address")?.parse().ok()?,
            reason: Reason::from_code(field("reason")?)?,
            message: event.message,
            time: event.last_timestamp?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(users: &[&str]) -> ShutOutList {
        let subjects: Vec<_> = users.iter().map(|name| json!({"kind": "User", "name": name})).collect();
        serde_json::from_value(json!({"metadata": {"resourceVersion": "7"}, "subjects": subjects})).unwrap()
    }

    #[test]
    fn the_list_survives_its_subjects_and_keeps_what_was_added_by_hand() {
        let users = [
            "system:node:by-hand",
            "somebody",
            "system:node:a.b",
            "node-authorizer:held:a.b:aws:i-1",
            "node-authorizer:lifting:a.b:a.b",
        ];
        let read = list(&users);
        assert_eq!(read.entries.values().collect::<Vec<_>>(), [&ShutOutState::Held, &ShutOutState::Lifting]);
        assert_eq!(read.names().iter().map(NodeName::as_str).collect::<Vec<_>>(), ["a.b", "by-hand"]);
        assert_eq!(serde_json::from_value::<ShutOutList>(read.to_patch()).unwrap(), read);

        let lifted = ShutOutList { entries: BTreeMap::new(), ..read };
        assert_eq!(lifted.to_patch()["subjects"], list(&users[..2]).to_patch()["subjects"]);
    }

    #[test]
    fn a_note_without_its_node_shuts_nobody_out() {
        assert_eq!(list(&["node-authorizer:held:a:a"]), list(&[]));
    }

    #[test]
    fn a_marks_identity_counts_only_if_it_has_the_labels_key() {
        let identity: Identity = "aws:i-1".parse().unwrap();
        let labels = [(format!("{MARK_LABEL}{}", identity.key()), String::new())].into();
        for (written, expected) in [("aws:i-1", Some(identity.clone())), ("aws:i-2", None)] {
            let annotations = [(format!("{MARK_ANNOTATION}{}", identity.key()), written.to_owned())].into();
            assert_eq!(marks(&labels, &annotations), [Holder { key: identity.key(), identity: expected }]);
        }
    }
}
