//! What a run leaves behind for the next one: `Record` in the cluster, and `Seen` in the folder.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::compare::Facts;
use super::settings::Settings;
use crate::admin::calls;
use crate::admin::workload::{
    MACHINES_CONFIG_MAP, MACHINES_KEY, Metadata, NAMESPACE_PATH, SETUP_ANNOTATION, with_data,
};
use crate::base::random;
use crate::kube::manifest::Object;
use crate::kube::{Api, JSON, MERGE_PATCH};

const HISTORY_ANNOTATION: &str = "node-authorizer/history";
/// A folder that is further behind is treated like one whose cluster was restored.
const MAX_RUNS_IN_HISTORY: usize = 1000;

/// All that a run decides, but for the machines file.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Setup {
    pub settings: Settings,
    /// Of our CAs and of the server.
    pub public_keys: Facts,
}

/// The cluster as this folder's last run left it.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Seen {
    /// The uid of the namespace `kube-system`, which a restore of etcd keeps and a new cluster does not.
    pub cluster: String,
    pub url: String,
    pub run: String,
    /// The `resourceVersion` of the record.
    pub version: String,
    /// Bans whose lines are gone, and whose nodes are still shut out.
    pub bans_to_lift: Vec<String>,
    pub setup: Setup,
    pub machines: String,
}

/// The machines file's ConfigMap. A run writes its `Setup` there too, so that one compare-and-swap decides everything.
/// Its history of runs tells a cluster that has moved on from one that has gone back.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Record {
    pub metadata: Metadata,
    data: BTreeMap<String, String>,
}

impl Setup {
    pub fn to_text(&self) -> Result<String> {
        Ok(serde_json::to_string(self)?)
    }
}

impl Record {
    pub fn read(api: &Api) -> Result<Self> {
        Ok(calls::get(api, &format!("{NAMESPACE_PATH}/configmaps/{MACHINES_CONFIG_MAP}"))?.unwrap_or_default())
    }

    pub fn object(machines: &str, setup: &str, history: &str) -> Result<Object> {
        let mut object = with_data("ConfigMap", MACHINES_CONFIG_MAP, serde_json::json!({MACHINES_KEY: machines}))?;
        object.body["metadata"]["annotations"] =
            serde_json::json!({SETUP_ANNOTATION: setup, HISTORY_ANNOTATION: history});
        Ok(object)
    }

    pub fn machines(&self) -> Option<&str> {
        self.data.get(MACHINES_KEY).map(|text| text.trim_start_matches('\u{feff}')).filter(|it| !it.trim().is_empty())
    }

    /// The newest comes first.
    pub fn runs(&self) -> impl Iterator<Item = &str> {
        self.metadata.annotations.get(HISTORY_ANNOTATION).into_iter().flat_map(|runs| runs.split_whitespace())
    }

    /// After a restore of etcd, versions are given out again, so the run must be the same too.
    pub fn is_as_left_by(&self, seen: &Seen) -> bool {
        self.metadata.resource_version == seen.version && self.runs().next() == Some(&seen.run)
    }

    /// Gives the new record. `None` means that somebody has changed it since it was read, and that nothing was stored.
    pub fn replace(&self, machines: &str, setup: &str, api: &Api) -> Result<Option<Self>> {
        let run = format!("{:08x}", random::number() as u32);
        let history: Vec<_> = [run.as_str()].into_iter().chain(self.runs()).take(MAX_RUNS_IN_HISTORY).collect();
        let Object { mut body, path, title, .. } = Self::object(machines, setup, &history.join(" "))?;
        body["metadata"]["resourceVersion"] = self.metadata.resource_version.as_str().into();
        let reply = match self.metadata.resource_version.as_str() {
            "" => api.send("POST", &format!("{NAMESPACE_PATH}/configmaps"), JSON, &body, calls::deadline())?,
            _ => api.send("PATCH", &path, MERGE_PATCH, &body, calls::deadline())?,
        };
        let stored = (reply.status != 409).then(|| reply.success()?.json());
        stored.transpose().with_context(|| format!("cannot apply {title}"))
    }
}
