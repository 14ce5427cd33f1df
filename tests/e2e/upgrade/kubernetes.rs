//! A cluster and a worker that we have joined go to the next minor version of Kubernetes, by the real kubeadm.

use std::process::Command;

use node_authorizer::base::text::documents;

use crate::support::*;

/// What a confined machine, which shares its network with others, cannot pass.
const PREFLIGHT: &str = "--ignore-preflight-errors=SystemVerification";

/// The machines of `tests/lab/kubeadm-cluster`, with the programs of one version. Using another is a package upgrade.
struct Packages<'a> {
    lab: &'a Lab,
    folder: String,
}

impl Packages<'_> {
    fn script(&self, verb: &str, arguments: &[&str]) -> Command {
        let mut command = tool(project("tests/lab/kubeadm-cluster"), &[verb, &self.lab.file("")]);
        command.args(arguments).env("KUBE_BIN", &self.folder);
        command
    }

    #[track_caller]
    fn shell(&self, machine: &str, script: &str) -> String {
        self.script("run", &[machine, "sh", "-ec", script]).finish().succeeds().stdout.trim().to_owned()
    }

    fn kubectl(&self, arguments: &str) -> String {
        self.shell("master", &format!("kubectl --kubeconfig=admin.kubeconfig {arguments}"))
    }

    fn version(&self) -> String {
        self.shell("master", "kubeadm version --output=short | sed 's/[-+].*//'")
    }

    /// As systemd does: the client, and then kubelet. The Node must come to report this version.
    #[track_caller]
    fn restart_kubelet(&self, machine: &str, server: &Server, outcome: &str) {
        self.shell(machine, "systemctl stop kubelet");
        self.lab.certs(&["--machine", machine]);
        let mut client = product(&["client", "--kubeadm", "--authorizer=x509", "--node-url", &server.url]);
        client.env("TIMEOUT", "100s").envs([
            ("TLS_CLIENT_CA", self.lab.file("ca.pem")),
            ("TLS_CERT", self.lab.file(&format!("machines/{machine}.pem"))),
            ("TLS_PRIVATE_KEY", self.lab.file(&format!("machines/{machine}-key.pem"))),
        ]);
        let script = project("tests/lab/kubeadm-cluster");
        let mut client = client.under(&[script.to_str().unwrap(), "run", &self.lab.file(""), machine]);
        client.env("KUBE_BIN", &self.folder).finish().ends(0, outcome);

        self.shell(machine, "systemctl start kubelet");
        let (version, query) = (self.version(), format!("get node {machine} --ignore-not-found --no-headers"));
        until(&format!("{machine} is Ready with {version}"), || {
            self.shell(machine, &format!("systemctl is-active kubelet || {{ tail {machine}/kubelet.log; exit 1; }}"));
            let node = self.kubectl(&query);
            node.contains(" Ready ") && node.contains(&version)
        });
    }
}

impl Drop for Packages<'_> {
    fn drop(&mut self) {
        self.script("down", &[]).finish();
    }
}

/// The lab's own addresses must be reached without the tests' dead proxy.
fn product(arguments: &[&str]) -> Command {
    let mut command = binary(arguments);
    command.env("NO_PROXY", "198.18.0.0/24");
    command
}

fn start_server(packages: &Packages) -> Server {
    let lab = packages.lab;
    product(&["grant", "--kubeconfig", &lab.file("admin.kubeconfig")]).finish().succeeds();
    let mut kubeconfig = documents(&lab.read("admin.kubeconfig")).unwrap().remove(0);
    kubeconfig["users"][0]["user"] = json!({"token": packages.kubectl("-n kube-system create token node-authorizer")});
    let mut server = product(&["server", "--authorizer=x509", "--listen=127.0.0.1:0", "--cluster-name=test"]);
    Server::ready(server.envs([
        ("KUBECONFIG", lab.write("server.kubeconfig", kubeconfig.to_string())),
        ("TLS_CLIENT_CA", lab.file("ca.pem")),
        ("TLS_CERT", lab.file("server.pem")),
        ("TLS_PRIVATE_KEY", lab.file("server-key.pem")),
    ]))
}

/// kubeadm reads the API server's address from it.
fn add_mirror_pod(packages: &Packages) {
    let endpoint = format!("{}:6443", packages.lab.read("master/address").trim());
    let pod = json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "name": "kube-apiserver-master", "namespace": "kube-system",
            "labels": {"component": "kube-apiserver", "tier": "control-plane"},
            "annotations": {"kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint": endpoint},
        },
        "spec": {"nodeName": "master", "containers": [{"name": "kube-apiserver", "image": "none"}]},
    });
    packages.kubectl(&format!("create -f {}", packages.lab.write("mirror-pod.json", pod.to_string())));
}

/// No kubelet runs the lab's static pods. So their manifests are written and started first, and `upgrade apply` does
/// what is left for the cluster.
fn upgrade_control_plane(new: &Packages) {
    let version = new.version();
    new.shell("master", &format!("sed -i 's/^kubernetesVersion:.*/kubernetesVersion: {version}/' kubeadm.yaml"));
    new.shell("master", "kubeadm init phase control-plane all --config kubeadm.yaml");
    new.script("restart", &[]).finish().succeeds();
    add_mirror_pod(new);
    let skipped = "--skip-phases=preflight,control-plane,kubelet-config,addon,post-upgrade";
    new.shell("master", &format!("kubeadm upgrade apply {version} --yes {skipped}"));
    assert_has(&new.kubectl("get --raw /version"), &version);
    assert_has(&new.kubectl("-n kube-system get configmap kubeadm-config -o yaml"), &version);
}

#[test]
#[ignore = "needs tests/run"]
fn slow_kubeadm_upgrades_a_cluster_and_its_joined_worker() {
    need!(isolated_root().and(program("containerd")).and(program("runc")));
    let folder =
        |name| std::env::var(name).ok().filter(|it| !it.is_empty()).ok_or(format!("needs {name}, from tests/run"));
    let lab = &Lab::new();
    let old = Packages { lab, folder: need!(folder("OLDER_KUBE_BIN")) };
    let new = Packages { lab, folder: need!(folder("KUBE_BIN")) };
    old.script("up", &[]).finish().succeeds();
    let minor = |packages: &Packages| packages.version().split('.').nth(1).unwrap().parse::<u32>().unwrap();
    need!(
        (minor(&new) == minor(&old) + 1).then_some(()).ok_or("needs the minor version after OLDER_KUBE_BIN".to_owned())
    );

    let server = start_server(&old);
    old.script("machine", &["worker"]).finish().succeeds();
    old.restart_kubelet("worker", &server, "authorized as");
    until("the runtime is noted on the Node", || old.kubectl("get node worker -o yaml").contains("cri-socket"));
    let certificate = || new.shell("worker", "cat /var/lib/kubelet/pki/kubelet-client-current.pem");
    let joined_with = certificate();

    upgrade_control_plane(&new);
    new.shell("worker", &format!("kubeadm upgrade node {PREFLIGHT}"));
    let configuration = || new.shell("worker", "tail -n+1 /var/lib/kubelet/*.yaml /var/lib/kubelet/*.env");
    let upgraded = configuration();
    assert_has(&upgraded, "instance-config.yaml");
    new.restart_kubelet("worker", &server, "skipped");
    assert_eq!((configuration(), certificate()), (upgraded, joined_with));

    // The server has run throughout. The worker still heals, and a new one joins.
    new.shell("worker", "systemctl stop kubelet; : >/var/lib/kubelet/pki/kubelet-client-current.pem");
    new.kubectl("delete node worker");
    new.restart_kubelet("worker", &server, "authorized as");
    new.script("machine", &["newcomer"]).finish().succeeds();
    new.restart_kubelet("newcomer", &server, "authorized as");
}
