//! What a master's kubelet and the scheduler do for the DaemonSet's pod. The real controller makes and deletes the
//! pods. The lab runs no container, so the pod's server is a process in the master's network.

use std::process::Command;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use node_authorizer::base::text::from_base64;

use crate::admin::setup::{KUBE_SYSTEM, data};
use crate::support::*;

pub const LAB_SCRIPT: &str = "tests/lab/masters";
/// This image holds the last release. Every other image holds today's build.
pub const RELEASED_IMAGE: &str = "registry.test/ours:released";

/// The address of the Service `kubernetes`, which nothing in the lab provides.
const SERVICE_ADDRESS: &str = "10.96.0.1";
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
const MASTER_LABEL: &str = "node-role.kubernetes.io/control-plane";

/// How far the cluster's network has been set up.
#[derive(Clone, Copy, PartialEq)]
pub enum Network {
    /// No Node is Ready, and the Service's address leads nowhere.
    NoAddOn,
    /// The Nodes are Ready, but the Service's address leads nowhere.
    NoKubeProxy,
    /// The address that a pod is given for the Service leads to its master's API server.
    Complete,
}

/// Dropping it is a power cut: the server ends, and nothing more is reported.
pub struct Kubelet {
    stop: mpsc::Sender<()>,
    thread: Option<JoinHandle<()>>,
}

struct Master {
    cluster: Arc<Cluster>,
    number: usize,
    name: String,
    network: Network,
    running: Option<RunningPod>,
}

struct RunningPod {
    name: String,
    server: Background,
    _volumes: Lab,
}

impl Kubelet {
    /// Registers the Node `master-NUMBER` as kubeadm would.
    pub fn start(cluster: &Arc<Cluster>, number: usize, network: Network) -> Self {
        let name = format!("master-{number}");
        let node = json!({
            "metadata": {"name": name, "labels": {MASTER_LABEL: ""}},
            "spec": {"taints": [{"key": MASTER_LABEL, "effect": "NoSchedule"}]},
        });
        cluster.must("POST", "/api/v1/nodes", node);
        let master = Master { cluster: cluster.clone(), number, name, network, running: None };
        let (stop, stopped) = mpsc::channel();
        Self { stop, thread: Some(thread::spawn(move || master.run(&stopped))) }
    }
}

impl Drop for Kubelet {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

impl Master {
    fn run(mut self, stopped: &mpsc::Receiver<()>) {
        let mut next_heartbeat = Instant::now();
        while stopped.recv_timeout(POLL_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
            if Instant::now() >= next_heartbeat {
                self.send_heartbeat();
                next_heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
            }
            if let Some(pod) = self.own_pod() {
                self.sync(&pod);
            }
        }
        if let Some(pod) = &self.running {
            println!("--- the log of {} on {}:\n{}", pod.name, self.name, pod.server.log());
        }
    }

    fn send_heartbeat(&self) {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let status = if self.network == Network::NoAddOn { "False" } else { "True" };
        let ready = json!({"type": "Ready", "status": status, "lastHeartbeatTime": now});
        let path = format!("/api/v1/nodes/{}/status", self.name);
        self.cluster.must("PATCH", &path, json!({"status": {"conditions": [ready]}}));
    }

    /// The controller names a pod's Node in the pod's affinity.
    fn own_pod(&self) -> Option<Value> {
        let node_name = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution\
                         /nodeSelectorTerms/0/matchFields/0/values/0";
        let pods = self.cluster.get(&format!("{KUBE_SYSTEM}/pods"))?;
        pods["items"].as_array()?.iter().find(|pod| pod.pointer(node_name) == Some(&json!(self.name))).cloned()
    }

    /// Takes the pod one step further. A write can fail if the controller has just deleted the pod.
    fn sync(&mut self, pod: &Value) {
        let name = pod["metadata"]["name"].as_str().unwrap();
        let path = format!("{KUBE_SYSTEM}/pods/{name}");
        if pod["metadata"]["deletionTimestamp"].is_string() {
            self.running = None;
            self.cluster.admin("DELETE", &format!("{path}?gracePeriodSeconds=0"), Value::Null);
            return;
        }
        if pod["spec"]["nodeName"].is_null() {
            let binding = json!({"metadata": {"name": name}, "target": {"kind": "Node", "name": self.name}});
            self.cluster.admin("POST", &format!("{path}/binding"), binding);
            return;
        }
        let Some(running) = self.running.as_ref().filter(|running| running.name == name) else {
            self.running = None;
            let volumes = Lab::new();
            let server = self.server_command(&pod["spec"], &volumes).start();
            self.running = Some(RunningPod { name: name.to_owned(), server, _volumes: volumes });
            return;
        };
        let is_ready = running.server.is_running() && running.server.log().contains("] ready");
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
        let reported = &pod["status"]["conditions"][0];
        if reported["type"] != "Ready" || reported["status"] != ready["status"] {
            let status = json!({"phase": "Running", "conditions": [ready]});
            self.cluster.admin("PATCH", &format!("{path}/status"), json!({"status": status}));
        }
    }

    /// The container's own arguments and variables, with its volumes under `root`.
    fn server_command(&self, pod: &Value, root: &Lab) -> Command {
        let cluster = &self.cluster;
        let container = &pod["containers"][0];
        let mount_paths = self.mount_volumes(pod, root);
        let with_paths_under_root = |value: &Value| {
            let mut text = value.as_str().unwrap().to_owned();
            for path in &mount_paths {
                text = text.replace(&format!("{path}/"), &root.file(&format!(".{path}/")));
            }
            text
        };
        let mut server = binary(&[]);
        if container["image"] == RELEASED_IMAGE {
            server = server.with_program(released_binary().unwrap());
        }
        server.args(container["args"].as_array().unwrap().iter().map(with_paths_under_root));
        let settings = container["envFrom"][0]["configMapRef"]["name"].as_str().unwrap();
        for (name, value) in data(cluster, &format!("configmaps/{settings}")).as_object().unwrap() {
            server.env(name, value.as_str().unwrap());
        }
        for variable in container["env"].as_array().unwrap() {
            server.env(variable["name"].as_str().unwrap(), with_paths_under_root(&variable["value"]));
        }

        root.write("token", cluster.service_account_token());
        let mut in_pod = cluster.in_pod(root, &mut server);
        if self.network != Network::Complete {
            in_pod.env("KUBERNETES_SERVICE_HOST", SERVICE_ADDRESS).env("KUBERNETES_SERVICE_PORT", "443");
            in_pod.env("NO_PROXY", SERVICE_ADDRESS);
        }
        in_pod.under(&[&lab_script(), "run", &cluster.file(""), &self.number.to_string()])
    }

    /// Writes the files of the container's Secrets and ConfigMaps, once, and returns their paths in the container.
    fn mount_volumes(&self, pod: &Value, root: &Lab) -> Vec<String> {
        let mut mount_paths = Vec::new();
        for mount in pod["containers"][0]["volumeMounts"].as_array().unwrap() {
            let volume = pod["volumes"].as_array().unwrap().iter().find(|it| it["name"] == mount["name"]).unwrap();
            let (secret, config_map) = (volume["secret"]["secretName"].as_str(), volume["configMap"]["name"].as_str());
            let object = match (secret, config_map) {
                (Some(name), _) => format!("secrets/{name}"),
                (_, Some(name)) => format!("configmaps/{name}"),
                // The service account's volume.
                _ => continue,
            };
            let path = mount["mountPath"].as_str().unwrap();
            std::fs::create_dir(root.file(&format!(".{path}"))).unwrap();
            for (file, content) in data(&self.cluster, &object).as_object().unwrap() {
                let content = content.as_str().unwrap();
                let bytes = if secret.is_some() { from_base64(content).unwrap() } else { content.into() };
                root.write(&format!(".{path}/{file}"), bytes);
            }
            mount_paths.push(path.to_owned());
        }
        mount_paths
    }
}

pub fn lab_script() -> String {
    project(LAB_SCRIPT).to_str().unwrap().to_owned()
}
