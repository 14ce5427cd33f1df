//! Waiting for the DaemonSet's pods, and finding out why one is not ready.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use crate::admin::workload::{DaemonSet, NAME, NAMESPACE_PATH};
use crate::admin::{Kubeconfig, Say, calls};
use crate::base::failure::{Failure, OrFail};
use crate::base::text::{excerpt, is_repetition};
use crate::base::time::Deadline;
use crate::kube::Api;
use crate::net::encode;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

struct Progress {
    is_complete: bool,
    summary: String,
    /// Why pods are missing or not ready.
    reasons: Vec<String>,
}

/// Shows the progress whenever it changes. `api` is replaced if its credential expires meanwhile.
pub fn wait(api: &mut Api, kubeconfig: &Kubeconfig, deadline: Deadline, say: Say) -> Result<(), Failure> {
    let (mut shown_summary, mut shown_reasons) = (String::new(), Vec::<String>::new());
    loop {
        let progress = match Progress::read(api) {
            Ok(progress) => progress,
            Err(_) => {
                *api = kubeconfig.connect()?.api;
                Progress::read(api).or_give_up()?
            }
        };
        if progress.summary != shown_summary {
            say(&progress.summary);
        }
        let is_new = |reason: &&String| !shown_reasons.iter().any(|shown| is_repetition(shown, reason));
        progress.reasons.iter().filter(is_new).for_each(|reason| say(reason));
        if progress.is_complete {
            return Ok(());
        }
        if !deadline.pause(POLL_INTERVAL) {
            let why = [vec![progress.summary], progress.reasons].concat().join("; ");
            return Err(anyhow!("the objects are applied, but {why}")).or_give_up();
        }
        (shown_summary, shown_reasons) = (progress.summary, progress.reasons);
    }
}

impl Progress {
    fn read(api: &Api) -> Result<Self> {
        let DaemonSet { metadata, status, .. } = DaemonSet::read(api)?.context("the DaemonSet has been deleted")?;
        let (wanted, updated, ready) =
            (status.desired_number_scheduled, status.updated_number_scheduled, status.number_available);
        let waiting_for = |what: &str| Ok(Self { is_complete: false, summary: what.to_owned(), reasons: Vec::new() });
        if status.observed_generation < metadata.generation {
            return waiting_for("the controller manager has not seen the DaemonSet yet");
        }
        if wanted == 0 {
            return waiting_for(
                "no Node can run the server: one needs the label node-role.kubernetes.io/control-plane, \
                 with an empty value, and no taint that the DaemonSet does not tolerate",
            );
        }
        let is_complete = updated >= wanted && ready >= wanted;
        let summary = format!("of {wanted} servers, {updated} are up to date and {ready} are ready");
        let reasons = if is_complete { Vec::new() } else { reasons(api)? };
        Ok(Self { is_complete, summary, reasons })
    }
}

fn reasons(api: &Api) -> Result<Vec<String>> {
    let pods: Vec<Value> = calls::list(api, &format!("{NAMESPACE_PATH}/pods?labelSelector=k8s-app%3D{NAME}"))?;
    if pods.is_empty() {
        return Ok(last_warning(api, "DaemonSet", NAME).into_iter().collect());
    }
    let explain = |pod: &Value| {
        let name = pod["metadata"]["name"].as_str()?;
        let reason = reason_in_status(&pod["status"]).or_else(|| last_log_line(api, name));
        Some(format!("pod {name}: {}", reason.or_else(|| last_warning(api, "Pod", name))?))
    };
    Ok(pods.iter().filter(|pod| !is_ready(pod)).filter_map(explain).collect())
}

/// A server that runs and is not ready says why in its log. Without a running container, there is no log.
fn last_log_line(api: &Api, pod: &str) -> Option<String> {
    let path = format!("{NAMESPACE_PATH}/pods/{}/log?container={NAME}&tailLines=1", encode(pod));
    let reply = api.call("GET", &path).once(Deadline::after(Duration::from_secs(5))).ok()?.success().ok()?;
    Some(excerpt(reply.text().ok()?)).filter(|line| !line.is_empty())
}

/// Only an Event tells of a pod that could not be created, or of a volume that could not be mounted.
fn last_warning(api: &Api, kind: &str, name: &str) -> Option<String> {
    let selector = format!("type=Warning,involvedObject.kind={kind},involvedObject.name={name}");
    let path = format!("{NAMESPACE_PATH}/events?fieldSelector={}", encode(&selector));
    calls::list::<Value>(api, &path).ok()?.last().and_then(explanation)
}

/// What the pod's status says of a container that is not ready or, before there is one, of the pod.
fn reason_in_status(status: &Value) -> Option<String> {
    let has_message = |it: &&Value| it["message"].as_str().is_some_and(|message| !message.is_empty());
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

fn is_ready(pod: &Value) -> bool {
    let containers = items(&pod["status"]["containerStatuses"]);
    !containers.is_empty() && containers.iter().all(|container| container["ready"] == true)
}

/// Of a condition, a container's state or an Event. The message of an ended container is the end of its log, whose last
/// line says what happened.
fn explanation(source: &Value) -> Option<String> {
    let reason = source["reason"].as_str()?;
    let last_line = source["message"].as_str().and_then(|message| message.trim_end().lines().last());
    Some(last_line.map_or_else(|| reason.to_owned(), |line| format!("{reason}: {}", excerpt(line))))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
