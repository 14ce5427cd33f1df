//! A cluster from `tests/lab/kubeadm-cluster`, our server beside it, and machines to join to it.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

use node_authorizer::base::text::documents;
use node_authorizer::kube::Api;

use crate::support::*;

pub const CA: &str = "/etc/kubernetes/pki/ca.crt";
pub const CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const INSTANCE_CONFIG: &str = "/var/lib/kubelet/instance-config.yaml";
pub const FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
pub const KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";
pub const TOKEN: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
pub const CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const KUBELET_CONFIG_MAP: &str = "/api/v1/namespaces/kube-system/configmaps/kubelet-config";

const SCRIPT: &str = "tests/lab/kubeadm-cluster";
/// The lab's own addresses, which the product must reach without the tests' dead proxy.
const LAB_NETWORK: &str = "198.18.0.0/24,.svc";
/// What a confined machine, which shares its network with others, cannot pass.
const PREFLIGHT: &str = "--ignore-preflight-errors=SystemVerification,Swap,Port-10250,FileContent--proc-sys-net-ipv4-ip_forward,\
     FileContent--proc-sys-net-bridge-bridge-nf-call-iptables,FileExisting-crictl,FileExisting-conntrack,\
     FileExisting-iptables";

pub struct KubeadmCluster {
    folder: PathBuf,
    /// Tears the cluster down when its input closes, which also happens if the tests crash.
    janitor: Child,
}

impl KubeadmCluster {
    /// For tests that change nothing of the cluster but their own Nodes. Its kubelets have `maxPods: 42`.
    pub fn shared() -> Result<&'static Self, String> {
        static SHARED: OnceLock<Result<KubeadmCluster, String>> = OnceLock::new();
        let start = || Self::own().inspect(|cluster| cluster.set_max_pods(42));
        SHARED.get_or_init(start).as_ref().map_err(String::clone)
    }

    /// With the grant applied.
    pub fn own() -> Result<Self, String> {
        std::env::var_os("KUBE_BIN").ok_or("needs Kubernetes, which tests/run finds")?;
        isolated_root().and(program("containerd")).and(program("runc"))?;
        let folder = tempfile::tempdir().unwrap().keep();
        let mut janitor = tool("sh", &["-c", r#"cat; "$0" down "$1"; rm -rf "$1""#]);
        janitor.args([&project(SCRIPT), &folder]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let cluster = Self { janitor: janitor.spawn().unwrap(), folder };
        cluster.script("up", &[]).finish().succeeds();
        product(&["grant", "--kubeconfig", &cluster.file("admin.kubeconfig")]).finish().succeeds();
        cluster.write_server_kubeconfig();
        Ok(cluster)
    }

    pub fn script(&self, verb: &str, arguments: &[&str]) -> Command {
        let mut command = tool(project(SCRIPT), &[verb, &self.file("")]);
        command.args(arguments);
        command
    }

    pub fn file(&self, name: &str) -> String {
        self.folder.join(name).to_str().unwrap().to_owned()
    }

    /// Runs a script on the control-plane machine, in the cluster's folder.
    #[track_caller]
    pub fn on_master(&self, script: &str) -> String {
        self.script("run", &["master", "sh", "-ec", script]).finish().succeeds().stdout
    }

    /// It connects anew each time, because tests change the address and the CA.
    pub fn admin(&self) -> Api {
        Api::connect(Some(self.file("admin.kubeconfig").as_ref())).unwrap()
    }

    #[track_caller]
    pub fn must(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, reply) = Cluster::call(&self.admin(), method, path, body);
        assert!(status < 300, "{method} {path}: {status} {reply}");
        reply
    }

    /// The administrator's address and CA, with a token of the server's service account.
    pub fn write_server_kubeconfig(&self) {
        let path = "/api/v1/namespaces/kube-system/serviceaccounts/node-authorizer/token";
        let token = &self.must("POST", path, json!({"spec": {"expirationSeconds": 86400}}))["status"]["token"];
        let mut config = yaml(&std::fs::read_to_string(self.file("admin.kubeconfig")).unwrap());
        config["users"][0]["user"] = json!({"token": token});
        std::fs::write(self.file("server.kubeconfig"), config.to_string()).unwrap();
    }

    pub fn kubelet_config(&self) -> String {
        self.must("GET", KUBELET_CONFIG_MAP, Value::Null)["data"]["kubelet"].as_str().unwrap().to_owned()
    }

    pub fn set_kubelet_config(&self, text: &str) {
        self.must("PATCH", KUBELET_CONFIG_MAP, json!({"data": {"kubelet": text}}));
    }

    pub fn set_max_pods(&self, count: u32) {
        let config = self.kubelet_config();
        let others: Vec<_> = config.lines().filter(|line| !line.starts_with("maxPods:")).collect();
        self.set_kubelet_config(&format!("{}\nmaxPods: {count}\n", others.join("\n")));
    }

    /// The whole command, as an administrator would paste it.
    pub fn kubeadm_join(&self) -> String {
        format!("{} {PREFLIGHT}", self.on_master("kubeadm token create --print-join-command").trim())
    }

    /// A blank worker, whose node name is to be its hostname.
    pub fn machine(&self) -> Machine<'_> {
        self.machine_behind(None)
    }

    pub fn machine_behind(&self, link: Option<&Link>) -> Machine<'_> {
        let hostname = unique("host");
        self.script("machine", &[&hostname]).envs(link.map(|link| ("LINK", link.id().to_string()))).finish().succeeds();
        Machine { cluster: self, name: hostname.clone(), hostname }
    }

    /// The address of the API server and of our own, which a machine behind a link can reach too.
    pub fn master_address(&self) -> String {
        std::fs::read_to_string(self.file("master/address")).unwrap().trim().to_owned()
    }

    pub fn door(&self) -> Door {
        self.door_with(&[])
    }

    /// With these further flags for the server.
    pub fn door_with(&self, flags: &[&str]) -> Door {
        let lab = Lab::new();
        Door { server: self.server_with(&lab, &self.on_master(&format!("cat {CA}")), flags), lab }
    }

    /// With a certificate that names these cluster CAs.
    pub fn server(&self, lab: &Lab, bundle: &str) -> Server {
        self.server_with(lab, bundle, &[])
    }

    fn server_with(&self, lab: &Lab, bundle: &str, flags: &[&str]) -> Server {
        let address = self.master_address();
        let names = format!("--san={address},authorizer.svc");
        std::fs::remove_file(lab.file("server.pem")).unwrap();
        lab.certs(&[&names, "--cluster-ca", &lab.write("cluster-ca.pem", bundle)]);
        let mut command = product(&["server", "--cluster-name=test"]);
        command.args(flags).envs([
            ("AUTHORIZER", "x509".to_owned()),
            ("LISTEN", format!("{address}:0")),
            ("KUBECONFIG", self.file("server.kubeconfig")),
            ("TLS_CLIENT_CA", lab.file("ca.pem")),
            ("TLS_CERT", lab.file("server.pem")),
            ("TLS_PRIVATE_KEY", lab.file("server-key.pem")),
        ]);
        let mut server = Server::ready(&mut command);
        server.url = format!("https://{address}:{}", server.port);
        server
    }
}

impl Drop for KubeadmCluster {
    fn drop(&mut self) {
        let _ = self.janitor.wait();
    }
}

/// Our server, with the certificates that it takes.
pub struct Door {
    pub server: Server,
    pub lab: Lab,
}

impl Door {
    /// A blank worker with a certificate of its own, for a node name that is not its hostname.
    pub fn enrol<'a>(&self, cluster: &'a KubeadmCluster) -> Machine<'a> {
        self.enrol_behind(cluster, None)
    }

    pub fn enrol_behind<'a>(&self, cluster: &'a KubeadmCluster, link: Option<&Link>) -> Machine<'a> {
        let mut machine = cluster.machine_behind(link);
        machine.name = unique("worker");
        self.lab.certs(&["--machine", &machine.name]);
        machine
    }

    /// The client, as yet on no machine. It is told nothing of the cluster.
    pub fn client_for(&self, machine: &Machine, arguments: &[&str]) -> Command {
        let mut client = product(&["client"]);
        client.args(arguments).envs([
            ("AUTHORIZER", "x509".to_owned()),
            ("NODE_AUTHORIZER_URL", self.server.url.clone()),
            ("KUBEADM", "true".to_owned()),
            ("TIMEOUT", "100s".to_owned()),
            ("TLS_CLIENT_CA", self.lab.file("ca.pem")),
            ("TLS_CERT", self.lab.file(&format!("machines/{}.pem", machine.name))),
            ("TLS_PRIVATE_KEY", self.lab.file(&format!("machines/{}-key.pem", machine.name))),
        ]);
        client
    }

    /// Runs the client after a script that may mount things for it alone.
    pub fn run_client_after(&self, machine: &Machine, script: &str, arguments: &[&str]) -> Finished {
        let wrapper = ["unshare", "--mount", "sh", "-ec", &format!("{script}; exec \"$0\" \"$@\"")];
        machine.run(&mut self.client_for(machine, arguments).under(&wrapper)).finish()
    }

    pub fn run_client(&self, machine: &Machine, arguments: &[&str]) -> Finished {
        machine.run(&mut self.client_for(machine, arguments)).finish()
    }

    /// Joins the machine first.
    pub fn traffic_of_an_idle_check_in(&self, machine: &Machine, link: &Link) -> Traffic {
        let check_in = || self.run_client(machine, &["--check-in", "--runtime-dir=/run/node-authorizer"]).succeeds();
        self.restart_kubelet(machine, "authorized as");
        check_in();
        // Kubelet's own traffic would be counted too.
        machine.stop_kubelet();
        link.traffic();
        assert_eq!(check_in().stderr, "");
        link.traffic()
    }

    /// What systemd does at a restart of kubelet. The client's last line must have `outcome`.
    #[track_caller]
    pub fn restart_kubelet(&self, machine: &Machine, outcome: &str) -> Finished {
        machine.stop_kubelet();
        let client = self.run_client(machine, &[]).ends(0, outcome);
        machine.start_kubelet();
        client
    }
}

pub struct Machine<'a> {
    cluster: &'a KubeadmCluster,
    pub hostname: String,
    pub name: String,
}

impl Machine<'_> {
    pub fn run(&self, command: &mut Command) -> Command {
        let script = project(SCRIPT);
        let mut command = command.under(&[script.to_str().unwrap(), "run", &self.cluster.file(""), &self.hostname]);
        command.env("KUBE_BIN", std::env::var_os("KUBE_BIN").unwrap());
        command
    }

    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        self.run(&mut tool("sh", &["-ec", script])).finish().succeeds().stdout
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        self.shell(&format!("cat {path}"))
    }

    pub fn has(&self, path: &str) -> bool {
        self.run(&mut tool("test", &["-e", path])).finish().code == Some(0)
    }

    pub fn node_path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    /// Null if there is no such Node.
    pub fn node(&self) -> Value {
        let (status, node) = Cluster::call(&self.cluster.admin(), "GET", &self.node_path(), Value::Null);
        if status == 200 { node } else { Value::Null }
    }

    /// Also spares the test the wait until the cluster has noticed.
    pub fn stop_kubelet(&self) {
        self.shell("systemctl stop kubelet");
        let status = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
        Cluster::call(&self.cluster.admin(), "PATCH", &format!("{}/status", self.node_path()), status);
    }

    #[track_caller]
    pub fn start_kubelet(&self) {
        self.shell("systemctl start kubelet");
        self.await_ready();
    }

    /// Fails at once if kubelet exits, because nothing here starts it again.
    #[track_caller]
    pub fn await_ready(&self) {
        until(&format!("{} is Ready", self.name), || {
            let log = self.cluster.file(&format!("{}/kubelet.log", self.hostname));
            self.shell(&format!("systemctl is-active kubelet || {{ tail {log}; exit 1; }}"));
            let conditions = self.node()["status"]["conditions"].take();
            conditions.as_array().into_iter().flatten().any(|it| it["type"] == "Ready" && it["status"] == "True")
        });
    }

    pub fn max_pods(&self) -> Value {
        self.node()["status"]["capacity"]["pods"].take()
    }

    /// Up to 1.33 kubeadm needs an annotation, which the server adds a moment after the Node registers.
    #[track_caller]
    pub fn upgrade(&self) {
        until("the runtime is noted on the Node", || self.noted_socket().is_string());
        self.shell(&format!("kubeadm upgrade node {PREFLIGHT}"));
    }

    pub fn noted_socket(&self) -> Value {
        self.node()["metadata"]["annotations"]["kubeadm.alpha.kubernetes.io/cri-socket"].take()
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        self.cluster.script("down", &[&self.hostname]).finish();
    }
}

fn product(arguments: &[&str]) -> Command {
    let mut command = binary(arguments);
    command.env("NO_PROXY", LAB_NETWORK);
    command
}

pub fn yaml(text: &str) -> Value {
    documents(text).unwrap().remove(0)
}
