//! The cluster of `tests/lab/masters`, and an administrator and machines that reach it by the name of all masters.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Arc;

use node_authorizer::kube::Api;
use node_authorizer::kube::kubeconfig::Access;

use super::kubelet::{Kubelet, LAB_SCRIPT, Network, lab_script};
use crate::admin::setup::{KUBE_SYSTEM, as_if_made_by_kubeadm};
use crate::support::*;

/// The name that leads to every master, with master 1 first.
pub const ALL_MASTERS: &str = "masters.test";

pub struct Masters {
    kubelets: BTreeMap<usize, Kubelet>,
    /// Reaches the API server of the last master.
    pub cluster: Arc<Cluster>,
    pub lab: Lab,
}

impl Masters {
    pub fn start(count: usize, network: Network) -> Result<Self, String> {
        isolated_root()?;
        let variables = [
            ("MASTERS", &*count.to_string()),
            ("CONTROLLERS", "csrsigning,csrapproving,serviceaccount,daemonset,nodelifecycle"),
            // Kubernetes gives a silent master 50 s by default.
            ("KCM_ARGS", "--node-monitor-grace-period=20s --node-monitor-period=1s"),
        ];
        let cluster = Arc::new(Cluster::started_by(LAB_SCRIPT, &variables)?);
        as_if_made_by_kubeadm(&cluster);
        let lab = Lab::new();
        let kubeconfig = std::fs::read_to_string(cluster.file("admin.kubeconfig")).unwrap();
        lab.write("admin.kubeconfig", kubeconfig.replace(&cluster.url, &format!("https://{ALL_MASTERS}:6443")));
        let kubelets = (1..=count).map(|number| (number, Kubelet::start(&cluster, number, network)));
        Ok(Self { kubelets: kubelets.collect(), cluster, lab })
    }

    pub fn address(&self, number: usize) -> String {
        let hosts = std::fs::read_to_string(self.cluster.file("hosts")).unwrap();
        let mut addresses = hosts.lines().filter_map(|line| line.strip_suffix(ALL_MASTERS));
        addresses.nth(number - 1).unwrap().trim().to_owned()
    }

    pub fn lose(&mut self, number: usize) {
        tool(lab_script(), &["lose", &self.cluster.file(""), &number.to_string()]).finish().succeeds();
        self.kubelets.remove(&number);
    }

    /// Gives the command an /etc/hosts of its own, which has [`ALL_MASTERS`].
    fn resolving_masters(&self, command: &mut Command) -> Command {
        command.env("RESOLV_MULTI", "on").env("NO_PROXY", format!("{ALL_MASTERS},198.18.0.0/16"));
        let script = r#"mount --bind "$0" /etc/hosts && exec "$@""#;
        command.under(&["unshare", "--mount", "sh", "-c", script, &self.cluster.file("hosts")])
    }

    pub fn admin(&self, arguments: &[&str]) -> Command {
        self.resolving_masters(binary(arguments).env("KUBECONFIG", self.lab.file("admin.kubeconfig")))
    }

    /// With the folder `setup` in the lab.
    pub fn install(&self, arguments: &[&str]) -> Command {
        let mut command = self.admin(&["install", "--dir", &self.lab.file("setup")]);
        command.args(arguments);
        command
    }

    /// The client of a machine, with one server's address or with [`ALL_MASTERS`].
    pub fn client(&self, machine: &SimulatedNode, host: &str) -> Command {
        self.resolving_masters(&mut machine.client(&self.lab, &format!("https://{host}:10443")))
    }

    /// Makes `setup/pki` with the lab's own CA, and a server's certificate for every master's address.
    pub fn make_certificates(&self, names: &[String]) {
        std::fs::create_dir_all(self.lab.file("setup/pki")).unwrap();
        for file in ["ca.pem", "ca-key.pem"] {
            std::fs::copy(self.lab.file(file), self.lab.file(&format!("setup/pki/{file}"))).unwrap();
        }
        let mut certs = binary(&["certs", "--dir", &self.lab.file("setup/pki"), "--san", &names.join(",")]);
        certs.args(["--cluster-ca", &self.cluster.file("ca.pem")]).finish().succeeds();
    }

    /// What the API server of one master does with a write by this machine's kubelet.
    pub fn writes_of(&self, machine: &SimulatedNode, number: usize) -> Option<Writes> {
        let mut access = Access::read(&machine.on_disk("kubelet.kubeconfig")).unwrap();
        access.server = format!("https://{}:6443", self.address(number)).parse().unwrap();
        let patch = json!({"metadata": {"annotations": {"written": unique("at")}}});
        Writes::shown_by(OneTry(Api::new(access).unwrap()).answer("PATCH", &machine.node_path(), patch))
    }

    /// For each master whose pod is ready and not being deleted, the name of that pod.
    pub fn ready_pods(&self) -> BTreeMap<String, String> {
        let mut ready = BTreeMap::new();
        for pod in self.cluster.get(&format!("{KUBE_SYSTEM}/pods")).unwrap()["items"].as_array().unwrap() {
            let condition = &pod["status"]["conditions"][0];
            let is_ready = condition["type"] == "Ready" && condition["status"] == "True";
            if is_ready && pod["metadata"]["deletionTimestamp"].is_null() {
                let text = |field: &Value| field.as_str().unwrap().to_owned();
                ready.insert(text(&pod["spec"]["nodeName"]), text(&pod["metadata"]["name"]));
            }
        }
        ready
    }
}
