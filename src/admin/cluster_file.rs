//! The machines file that a cluster keeps in a ConfigMap, and getting it to the servers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::workload::{MACHINES_CONFIG_MAP, MACHINES_KEY, NAME, NAMESPACE_PATH};
use super::{Say, calls};
use crate::base::random;
use crate::base::time::Deadline;
use crate::identity::check_identity;
use crate::inventory::Machines;
use crate::kube::Api;
use crate::net::{encode, form};
use crate::pki::sha256_hex;

pub const TITLE: &str = "the cluster's machines file";
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const METRICS_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ClusterFile {
    /// Without a byte-order mark, as a server reads it.
    pub text: String,
    version: String,
}

pub fn path() -> String {
    format!("{NAMESPACE_PATH}/configmaps/{MACHINES_CONFIG_MAP}")
}

impl ClusterFile {
    /// `None` if there is no ConfigMap, as when every server runs outside a pod.
    pub fn read(api: &Api) -> Result<Option<Self>> {
        let Some(object) = calls::get::<Value>(api, &path())? else { return Ok(None) };
        let text = object["data"][MACHINES_KEY].as_str().unwrap_or_default();
        let version = object["metadata"]["resourceVersion"].as_str().context("the ConfigMap has no version")?;
        Ok(Some(Self { text: text.strip_prefix('\u{feff}').unwrap_or(text).to_owned(), version: version.to_owned() }))
    }

    pub fn parse(&self) -> Result<Machines> {
        Machines::parse(&self.text, check_identity).context(TITLE)
    }
}

/// Edits the newest file, again if somebody else was first. Says whether the cluster has one.
pub fn edit(api: &Api, edit: &dyn Fn(&str) -> String) -> Result<bool> {
    let mut exists = false;
    calls::until_stored(TITLE, &mut || {
        let Some(file) = ClusterFile::read(api)? else { return Ok(true) };
        exists = true;
        let patch = json!({"metadata": {"resourceVersion": file.version}, "data": {MACHINES_KEY: edit(&file.text)}});
        calls::patch(api, &path(), &patch)
    })?;
    Ok(exists)
}

/// Kubelet refreshes a mounted ConfigMap once a minute, but at once when its pod's annotations change.
pub fn nudge_servers(api: &Api) -> Result<()> {
    running_servers(api)?.iter().try_for_each(|pod| pod.nudge(api))
}

/// Waits until every server that runs in a pod has the file. Somebody else may change that meanwhile.
pub fn wait_for_servers(api: &Api, deadline: Deadline, say: Say) -> Result<()> {
    while let Some(file) = ClusterFile::read(api)? {
        let wanted = format!("node_authorizer_machines_file_info{{sha256=\"{}\"}} 1", sha256_hex(file.text.as_bytes()));
        let (mut behind, mut down) = (Vec::new(), Vec::new());
        for pod in running_servers(api)? {
            let name = pod.name();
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
            break;
        }
        ensure!(deadline.pause(POLL_INTERVAL), "not every server has loaded {TITLE}: {}", behind.join("; "));
    }
    Ok(())
}

/// A node can make a pod with our label, but none with a service account.
fn running_servers(api: &Api) -> Result<Vec<Pod>> {
    let fields = format!("spec.serviceAccountName={NAME},status.phase=Running");
    let query = form(&[("labelSelector", &format!("k8s-app={NAME}")), ("fieldSelector", &fields)]);
    Ok(calls::list(api, &format!("{NAMESPACE_PATH}/pods?{query}"))?.into_iter().map(Pod).collect())
}

struct Pod(Value);

impl Pod {
    fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }

    fn is_ready(&self) -> bool {
        let mut conditions = self.0["status"]["conditions"].as_array().into_iter().flatten();
        conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
    }

    fn nudge(&self, api: &Api) -> Result<()> {
        let path = format!("{NAMESPACE_PATH}/pods/{}", encode(self.name()));
        let patch = json!({"metadata": {"annotations": {"node-authorizer/refresh": random::number().to_string()}}});
        // A pod that has gone since we listed it is no cause for concern.
        match calls::patch(api, &path, &patch) {
            Err(error) if api.get(&path, calls::deadline())?.is_some() => Err(error),
            _ => Ok(()),
        }
    }

    fn metrics(&self, api: &Api) -> Result<String> {
        let port = self.0["spec"]["containers"][0]["ports"][0]["containerPort"].as_u64().context("it has no port")?;
        let path = format!("{NAMESPACE_PATH}/pods/https:{}:{port}/proxy/metrics", encode(self.name()));
        Ok(api.call("GET", &path).once(Deadline::after(METRICS_TIMEOUT))?.success()?.text()?.to_owned())
    }
}
