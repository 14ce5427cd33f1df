//! What the client remembers in `--state-dir`: its last join in `joined.json`, and its cluster in `cluster.json`.

use std::path::Path;

use anyhow::{Context, Result};
use log::warn;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::assignment::Assignment;
use super::cluster::Cluster;
use super::config::Config;
use super::following::Destination;
use crate::base::files;
use crate::base::text::from_json;
use crate::protocol::{ClusterInfo, Identity};

pub const JOINED: &str = "joined.json";
const CLUSTER: &str = "cluster.json";

pub struct Record {
    /// `None` until the source has answered once.
    pub machine: Option<Identity>,
    pub assignment: Assignment,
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
struct StoredCluster {
    own: ClusterInfo,
    published: Option<ClusterInfo>,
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

/// The cluster that kubelet used at the last run, and what the server had published.
pub fn recall_cluster(state_dir: &Path) -> Option<(Cluster, Option<Cluster>)> {
    load(&state_dir.join(CLUSTER), |StoredCluster { own, published }| {
        Ok((Cluster::from_info(&own)?, published.as_ref().map(Cluster::from_info).transpose()?))
    })
}

/// Call it after kubelet's files have changed, so that after a power cut the next run applies the same changes.
pub fn remember_cluster(config: &Config, Destination { cluster, published, .. }: &Destination) {
    if config.follows() && !cluster.roots.is_empty() {
        let published = published.as_ref().map(Cluster::to_info).transpose();
        let stored = published.and_then(|published| Ok(StoredCluster { own: cluster.to_info()?, published }));
        store(&config.state_dir.join(CLUSTER), stored, "this node knows its cluster only from kubelet's kubeconfig");
    }
}

/// A damaged file counts as none, because a node works without it.
fn load<S: DeserializeOwned, T>(path: &Path, check: fn(S) -> Result<T>) -> Option<T> {
    let parse = |bytes: &[u8]| from_json(bytes).and_then(check).with_context(|| path.display().to_string());
    let loaded = files::read(path).and_then(|bytes| parse(&bytes));
    if let Some(error) = loaded.as_ref().err().filter(|error| !files::is_missing(error)) {
        warn!("ignoring the record of the last join: {error:#}");
    }
    loaded.ok()
}

/// A failure is only a warning, because kubelet does not need the file.
fn store(path: &Path, stored: Result<impl Serialize>, loss: &str) {
    if let Err(error) = stored.and_then(|stored| files::update(path, &serde_json::to_vec(&stored)?, files::PRIVATE)) {
        warn!("{error:#}; without it {loss}; check --state-dir");
    }
}
