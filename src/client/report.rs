//! Noting on this node's own Node what it has, so that an operator can see when a change has reached every node.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use log::{debug, warn};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::api_server::ApiServer;
use super::config::Config;
use super::patience::Wait;
use super::plan::Joined;
use super::tls_files::TlsPaths;
use crate::base::files;
use crate::base::text::from_json;
use crate::base::time::{rfc3339, time_since_boot};
use crate::kube::objects::NODES;
use crate::kube::{Api, Part, accepted};
use crate::pki::{Certificate, pem};
use crate::protocol::{NodeName, NodeReport};

/// In the runtime folder. It spares a metered link the reading of the Node at every check-in.
const LAST_SEEN_FILE: &str = "report.json";
/// A restore of etcd can take the report back.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(24 * 3600);

/// The report that was on the Node when we last looked.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct LastSeen {
    report: NodeReport,
    seconds_since_boot: u64,
}

#[derive(Deserialize)]
struct Node {
    metadata: Metadata,
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

/// Writes to the Node only if its report is out of date. A failure is only a warning, because kubelet needs no report.
pub fn keep_up_to_date(config: &Config, joined: &Joined, api_server: &ApiServer, wait: Wait) {
    let report = describe(joined, &config.tls);
    let file = config.runtime_dir.as_ref().map(|folder| folder.join(LAST_SEEN_FILE));
    if file.as_deref().is_some_and(|file| was_seen_lately(file, &report)) {
        return;
    }
    let name = &joined.record.assignment.name;
    if let Err(error) = api_server.kubelets_api().and_then(|api| put_on_node(api, name, &report, wait)) {
        return warn!("cannot note on the Node what this node has: {error:#}");
    }
    if let Some(Err(error)) = file.map(|file| remember(&file, report)) {
        debug!("{error:#}");
    }
}

/// Call this before kubelet starts, because it may then register a new Node, which has no report.
pub fn forget(runtime_dir: &Path) {
    if let Err(error) = files::remove(&runtime_dir.join(LAST_SEEN_FILE)) {
        debug!("{error:#}");
    }
}

fn describe(joined: &Joined, tls: &TlsPaths) -> NodeReport {
    let certificates = |path: &Path| pem::read_certificates(path).unwrap_or_default();
    let own = tls.credential.as_ref().map(|(certificate, _)| certificates(certificate)).unwrap_or_default();
    let leaves = own.iter().filter(|certificate| !certificate.is_ca());
    NodeReport {
        version: crate::VERSION.to_owned(),
        cluster_cas: joined.cluster.pins().iter().map(ToString::to_string).collect(),
        client_certificate_expires: leaves.map(Certificate::not_after).max().map(rfc3339),
        ca_expires: certificates(&tls.server_ca).iter().map(Certificate::not_after).max().map(rfc3339),
    }
}

fn put_on_node(api: &Api, name: &NodeName, report: &NodeReport, wait: Wait) -> Result<()> {
    let (path, text) = (format!("{NODES}/{name}"), serde_json::to_string(report)?);
    let (node, _) = api.read::<Node>(&path, Part::Metadata, wait.deadline)?.context("kubelet has not registered it")?;
    if node.metadata.annotations.get(NodeReport::ANNOTATION) != Some(&text) {
        let patch = json!({"metadata": {"annotations": {NodeReport::ANNOTATION: text}}});
        accepted(api.patch(&path, &patch, wait.deadline)?)?;
    }
    Ok(())
}

fn was_seen_lately(file: &Path, report: &NodeReport) -> bool {
    let Ok(seen) = files::read(file).and_then(|bytes| from_json::<LastSeen>(&bytes)) else { return false };
    let age = time_since_boot().checked_sub(Duration::from_secs(seen.seconds_since_boot));
    seen.report == *report && age.is_some_and(|age| age < LOOK_AGAIN_AFTER)
}

fn remember(file: &Path, report: NodeReport) -> Result<()> {
    let seen = LastSeen { report, seconds_since_boot: time_since_boot().as_secs() };
    files::replace(file, &serde_json::to_vec(&seen)?)
}
