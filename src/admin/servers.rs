//! Waiting for the servers' pods, and finding out what holds one up.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Say;
use super::calls::{self, items, text};
use super::cluster_file::{ClusterFile, TITLE};
use super::workload::{DaemonSet, NAME, NAMESPACE_PATH};
use crate::base::random;
use crate::base::text::{excerpt, is_repetition};
use crate::base::time::Deadline;
use crate::kube::Api;
use crate::net::{encode, form};
use crate::pki::sha256_hex;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const POD_TIMEOUT: Duration = Duration::from_secs(5);

/// Looks until no obstacle is left, and shows each new one.
pub fn wait(deadline: Deadline, say: Say, look: &mut dyn FnMut() -> Result<Vec<String>>) -> Result<()> {
    let mut shown = Vec::<String>::new();
    loop {
        let obstacles = look()?;
        let Some((summary, reasons)) = obstacles.split_first() else { return Ok(()) };
        if shown.first() != Some(summary) {
            say(summary);
        }
        reasons.iter().filter(|new| !shown.iter().any(|old| is_repetition(old, new))).for_each(|new| say(new));
        ensure!(deadline.pause(POLL_INTERVAL), "{}", obstacles.join("; "));
        shown = obstacles;
    }
}

/// What keeps the DaemonSet from being rolled out: a summary, and then the reasons.
pub fn obstacles_to_rollout(api: &Api) -> Result<Vec<String>> {
    let DaemonSet(stored) = DaemonSet::read(api)?;
    let generation = stored["metadata"]["generation"].as_u64().context("the DaemonSet has been deleted")?;
    let [observed, wanted, updated, ready] =
        ["observedGeneration", "desiredNumberScheduled", "updatedNumberScheduled", "numberAvailable"]
            .map(|field| stored["status"][field].as_u64().unwrap_or(0));
    if observed < generation {
        return Ok(vec!["the controller manager has not seen the DaemonSet yet".to_owned()]);
    }
    if wanted == 0 {
        let need = "the label node-role.kubernetes.io/control-plane, with an empty value, and no taint that the \
                    DaemonSet does not tolerate";
        return Ok(vec![format!("no Node can run the server: one needs {need}")]);
    }
    if updated >= wanted && ready >= wanted {
        return Ok(Vec::new());
    }
    let mut obstacles = vec![format!("of {wanted} servers, {updated} are up to date and {ready} are ready")];
    let pods = pods(api)?;
    if pods.is_empty() {
        obstacles.extend(last_warning(api, "DaemonSet", NAME));
    }
    for pod in pods.iter().filter(|pod| !pod.is_ready()) {
        let reason = reason_in_status(&pod.0["status"]).or_else(|| pod.last_log_line(api));
        let reason = reason.or_else(|| last_warning(api, "Pod", pod.name()));
        obstacles.extend(reason.map(|reason| format!("pod {}: {reason}", pod.name())));
    }
    Ok(obstacles)
}

/// The same for the servers that lack the cluster's newest file. It nudges each of them.
pub fn obstacles_to_file(api: &Api, say: Say) -> Result<Vec<String>> {
    let Some(file) = ClusterFile::read(api)? else { return Ok(Vec::new()) };
    let wanted = format!("node_authorizer_machines_file_info{{sha256=\"{}\"}} 1", sha256_hex(file.text.as_bytes()));
    let (mut behind, mut down) = (Vec::new(), Vec::new());
    for pod in pods(api)?.iter().filter(|pod| pod.is_running()) {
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
    } else {
        behind.insert(0, format!("not every server has loaded {TITLE} yet"));
    }
    Ok(behind)
}

/// Kubelet refreshes a mounted ConfigMap once a minute, but at once when its pod's annotations change.
pub fn nudge(api: &Api) -> Result<()> {
    pods(api)?.iter().filter(|pod| pod.is_running()).try_for_each(|pod| pod.nudge(api))
}

/// A node can make a pod with our label, but none with a service account.
fn pods(api: &Api) -> Result<Vec<Pod>> {
    let (label, field) = (format!("k8s-app={NAME}"), format!("spec.serviceAccountName={NAME}"));
    let query = form(&[("labelSelector", &label), ("fieldSelector", &field)]);
    Ok(calls::list(api, &format!("{NAMESPACE_PATH}/pods?{query}"))?.into_iter().map(Pod).collect())
}

struct Pod(Value);

impl Pod {
    fn name(&self) -> &str {
        text(&self.0["metadata"]["name"])
    }

    fn is_running(&self) -> bool {
        self.0["status"]["phase"] == "Running"
    }

    fn is_ready(&self) -> bool {
        items(&self.0["status"]["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True")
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
        ask_pod(api, &format!("https:{}:{port}/proxy/metrics", encode(self.name())))
    }

    /// A server that runs and is not ready says why in its log. Without a running container, there is no log.
    fn last_log_line(&self, api: &Api) -> Option<String> {
        let line = ask_pod(api, &format!("{}/log?container={NAME}&tailLines=1", encode(self.name()))).ok()?;
        Some(excerpt(&line)).filter(|line| !line.is_empty())
    }
}

fn ask_pod(api: &Api, path: &str) -> Result<String> {
    let reply = api.call("GET", &format!("{NAMESPACE_PATH}/pods/{path}")).once(Deadline::after(POD_TIMEOUT))?;
    Ok(reply.success()?.text()?.to_owned())
}

/// Only an Event tells of a pod that could not be created, or of a volume that could not be mounted.
fn last_warning(api: &Api, kind: &str, name: &str) -> Option<String> {
    let selector = format!("type=Warning,involvedObject.kind={kind},involvedObject.name={name}");
    let path = format!("{NAMESPACE_PATH}/events?fieldSelector={}", encode(&selector));
    calls::list::<Value>(api, &path).ok()?.last().and_then(explanation)
}

/// What the pod's status says of a container that is not ready or, before there is one, of the pod.
fn reason_in_status(status: &Value) -> Option<String> {
    let has_message = |it: &&Value| !text(&it["message"]).is_empty();
    let Some(container) = items(&status["containerStatuses"]).iter().find(|it| it["ready"] != true) else {
        return items(&status["conditions"]).iter().find(has_message).and_then(explanation);
    };
    match container["state"].get("waiting") {
        // The back-off itself explains nothing. The run before it has the server's last words.
        Some(waiting) if waiting["reason"] == "CrashLoopBackOff" => explanation(&container["lastState"]["terminated"]),
        Some(waiting) => Some(waiting).filter(has_message).and_then(explanation),
        None => explanation(&container["state"]["terminated"]),
    }
}

/// Of a condition, a container's state or an Event. The message of an ended container is the end of its log, whose last
/// line says what happened.
fn explanation(source: &Value) -> Option<String> {
    let reason = source["reason"].as_str()?;
    let last_line = text(&source["message"]).trim_end().lines().last();
    Some(last_line.map_or_else(|| reason.to_owned(), |line| format!("{reason}: {}", excerpt(line))))
}
