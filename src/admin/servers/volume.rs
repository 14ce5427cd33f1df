//! Waiting for kubelet to refresh the volume that holds the machines file.

use anyhow::{Context, Result};
use serde_json::json;

use super::pod::{self, Pod};
use crate::admin::cluster_file::{ClusterFile, TITLE};
use crate::admin::workload::NAMESPACE_PATH;
use crate::admin::{Say, calls};
use crate::base::random;
use crate::kube::Api;
use crate::net::encode;
use crate::pki::sha256_hex;

/// The same for the servers that lack the cluster's newest file. It nudges each of them.
pub fn obstacles_to_file(api: &Api, say: Say) -> Result<Vec<String>> {
    let Some(file) = ClusterFile::read(api)? else { return Ok(Vec::new()) };
    let wanted = format!("node_authorizer_machines_file_info{{sha256=\"{}\"}} 1", sha256_hex(file.text.as_bytes()));
    let (mut behind, mut down) = (Vec::new(), Vec::new());
    for pod in pod::list(api)?.iter().filter(|pod| pod.status.phase == "Running") {
        let name = &pod.metadata.name;
        match pod.metrics(api) {
            Ok(metrics) if metrics.lines().any(|line| line == wanted) => continue,
            Ok(_) => behind.push(format!("pod {name} has another, or is of an earlier release")),
            // The pod of a master that is down still counts as running.
            Err(_) if !pod.is_ready() => down.push(name.to_owned()),
            Err(error) => behind.push(format!("cannot ask pod {name}: {error:#}")),
        }
        pod.nudge(api)?;
    }
    if behind.is_empty() {
        down.iter().for_each(|name| say(&format!("not waiting for pod {name}, which is down")));
    } else {
        behind.insert(0, format!("not every server has loaded {TITLE} yet"));
    }
    Ok(behind)
}

/// Kubelet refreshes a mounted ConfigMap once a minute, but at once when its pod's annotations change.
pub fn nudge(api: &Api) -> Result<()> {
    pod::list(api)?.iter().filter(|pod| pod.status.phase == "Running").try_for_each(|pod| pod.nudge(api))
}

impl Pod {
    fn nudge(&self, api: &Api) -> Result<()> {
        let path = format!("{NAMESPACE_PATH}/pods/{}", encode(&self.metadata.name));
        let patch = json!({"metadata": {"annotations": {"node-authorizer/refresh": random::number().to_string()}}});
        // A pod that has gone since we listed it is no cause for concern.
        match calls::patch(api, &path, &patch) {
            Err(error) if api.get(&path, calls::deadline())?.is_some() => Err(error),
            _ => Ok(()),
        }
    }

    fn metrics(&self, api: &Api) -> Result<String> {
        let port = self
            .spec
            .containers
            .iter()
            .flat_map(|it| it["ports"][0]["containerPort"].as_u64())
            .next()
            .context("it has no port")?;
        pod::ask(api, &format!("https:{}:{port}/proxy/metrics", encode(&self.metadata.name)))
    }
}
