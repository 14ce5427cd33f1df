//! What the client remembers in `--state-dir`: its last join in `joined.json`, and its cluster in `cluster.json`.

use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::assignment::Assignment;
use super::cluster::Cluster;
use super::notes::warn_once;
use crate::base::files;
use crate::base::text::from_json;
use crate::net::BaseUrl;
use crate::protocol::{ClusterInfo, Identity};

pub const JOINED: &str = "joined.json";
const CLUSTER: &str = "cluster.json";

#[derive(Clone)]
pub struct Record {
    /// `None` until the source has answered once.
    pub machine: Option<Identity>,
    pub assignment: Assignment,
}

/// What a node that follows the server remembers of its cluster.
#[derive(Clone)]
pub struct ClusterRecord {
    /// What kubelet uses.
    pub own: Cluster,
    /// What the server has published, as far as the node has applied it.
    pub published: Option<Cluster>,
    /// The address that an operator set on this node, while kubelet uses another because that one did not answer.
    pub operators_address: Option<BaseUrl>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    machine: Option<String>,
    name: String,
    taints: Vec<String>,
    provider_id: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct StoredCluster {
    own: ClusterInfo,
    published: Option<ClusterInfo>,
    #[serde(skip_serializing_if = "Option::is_none")]
    operators_address: Option<String>,
}

impl Record {
    pub fn read(state_dir: &Path) -> Option<Self> {
        load(&state_dir.join(JOINED), |Stored { machine, name, taints, provider_id }| {
            let machine = machine.map(|machine| machine.parse()).transpose()?;
            Ok(Self { machine, assignment: Assignment::new(&name, taints, provider_id)? })
        })
    }

    pub fn save(&self, state_dir: &Path) {
        let stored = Stored {
            machine: self.machine.as_ref().map(Identity::to_string),
            name: self.assignment.name.to_string(),
            taints: self.assignment.taints.clone(),
            provider_id: self.assignment.provider_id.clone(),
        };
        store(&state_dir.join(JOINED), Ok(stored), "a clone of this disk goes unnoticed, and taints are forgotten");
    }
}

impl ClusterRecord {
    pub fn read(state_dir: &Path) -> Option<Self> {
        load(&state_dir.join(CLUSTER), |stored: StoredCluster| {
            Ok(Self {
                own: Cluster::from_info(&stored.own)?,
                published: stored.published.as_ref().map(Cluster::from_info).transpose()?,
                operators_address: stored.operators_address.as_deref().map(BaseUrl::parse_https).transpose()?,
            })
        })
    }

    /// Call it after kubelet's files have changed, so that after a power cut the next run applies the same changes.
    pub fn save(&self, state_dir: &Path) {
        if !self.own.roots.is_empty() {
            let loss = "this node knows its cluster only from kubelet's kubeconfig";
            store(&state_dir.join(CLUSTER), self.to_stored(), loss);
        }
    }

    fn to_stored(&self) -> Result<StoredCluster> {
        Ok(StoredCluster {
            own: self.own.to_info()?,
            published: self.published.as_ref().map(Cluster::to_info).transpose()?,
            operators_address: self.operators_address.as_ref().map(BaseUrl::to_string),
        })
    }
}

/// A damaged file counts as none, because a node works without it.
fn load<S: DeserializeOwned, T>(path: &Path, check: fn(S) -> Result<T>) -> Option<T> {
    let parse = |bytes: &[u8]| from_json(bytes).and_then(check).with_context(|| path.display().to_string());
    let loaded = files::read(path).and_then(|bytes| parse(&bytes));
    if let Some(error) = loaded.as_ref().err().filter(|error| !files::is_missing(error)) {
        warn_once(format!("ignoring the record of an earlier run: {error:#}"));
    }
    loaded.ok()
}

/// A failure is only a warning, because kubelet does not need the file.
fn store(path: &Path, stored: Result<impl Serialize>, loss: &str) {
    if let Err(error) = stored.and_then(|stored| files::update(path, &serde_json::to_vec(&stored)?, files::PRIVATE)) {
        warn_once(format!("{error:#}; without it {loss}; check --state-dir"));
    }
}
