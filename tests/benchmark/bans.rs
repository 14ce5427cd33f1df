//! What shutting nodes out costs the API server, and how soon a ban takes hold.

use std::time::{Duration, Instant};

use node_authorizer::kube::Api;
use node_authorizer::kube::kubeconfig::Access;

use crate::measure::{median, process_cpu_ms};
use crate::support::*;

const POLICY_BINDING: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/node-authorizer-banned";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

/// A node's certificate and its lease, which is what a kubelet writes most often.
struct Kubelet {
    api: Api,
    lease: String,
}

impl Kubelet {
    fn new(cluster: &Cluster, name: &str) -> Self {
        let lab = Lab::new();
        for file in ["ca.pem", "ca-key.pem"] {
            lab.write(file, std::fs::read(cluster.file(file)).unwrap());
        }
        lab.issue("node", Lab::P256, &format!("/O=system:nodes/CN=system:node:{name}"), Lab::CLIENT_USE, 1);
        let user = json!({"client-certificate": lab.file("node.pem"), "client-key": lab.file("node-key.pem")});
        let kubeconfig = lab.write("kubeconfig", cluster.kubeconfig(user).to_string());
        cluster.add_node(name, "True", json!({}));
        cluster.must("POST", LEASES, json!({"metadata": {"name": name}}));
        Self { api: Api::new(Access::read(kubeconfig.as_ref()).unwrap()).unwrap(), lease: format!("{LEASES}/{name}") }
    }

    fn write(&self) -> u16 {
        Cluster::call(&self.api, "PATCH", &self.lease, json!({"spec": {"holderIdentity": unique("holder")}})).0
    }
}

pub fn run() {
    let (cluster, lab) = (Cluster::own().unwrap(), Lab::new());
    let server = lab.server(&cluster, "alwaysallow", &["--machines", &lab.write("machines", "# nobody")]);
    let stolen: Vec<_> = (0..5).map(|number| Kubelet::new(&cluster, &format!("stolen-{number}"))).collect();
    let (mut bans, mut from_the_load, mut from_the_edit) = (String::new(), Vec::new(), Vec::new());
    for (number, kubelet) in stolen.iter().enumerate() {
        assert_eq!(kubelet.write(), 200);
        let loads = || server.log().matches("reloaded the machines configuration").count();
        let (loads_before, edited) = (loads(), Instant::now());
        bans += &format!("ban stolen-{number}\n");
        lab.write("machines", &bans);
        let loaded = poll(|| loads() > loads_before);
        let refused = poll(|| kubelet.write() == 403);
        from_the_load.push(refused - loaded);
        from_the_edit.push(refused - edited);
    }
    println!(
        "the first refused write, at worst of five: {:.0?} after the ban is loaded, {:.1?} after the edit",
        from_the_load.iter().max().unwrap(),
        from_the_edit.iter().max().unwrap()
    );
    drop(server);
    let by_command = (0..5).map(|number| {
        let name = format!("by-command-{number}");
        cluster.add_node(&name, "True", json!({}));
        let started = Instant::now();
        binary(&["ban", &name, "--kubeconfig", &cluster.file("admin.kubeconfig")]).finish().succeeds();
        started.elapsed()
    });
    println!("`ban`, until it has seen the refusal, at worst of five: {:.0?}", by_command.max().unwrap());
    policy_cost(&cluster, &stolen[0]);
}

/// Returns when the condition first held. Unlike `until`, it keeps asking at short intervals.
fn poll(mut condition: impl FnMut() -> bool) -> Instant {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < PATIENCE);
        std::thread::sleep(Duration::from_millis(2));
    }
    Instant::now()
}

/// Rounds with and without the policy take turns, so that noise falls on both. The banned kubelet shows which holds.
fn policy_cost(cluster: &Cluster, banned: &Kubelet) {
    const WRITES: usize = 500;
    let (honest, mut binding) = (Kubelet::new(cluster, "honest"), cluster.get(POLICY_BINDING).unwrap());
    binding["metadata"] = json!({"name": binding["metadata"]["name"]});
    let api_server = std::fs::read_to_string(cluster.file("kube-apiserver.pid")).unwrap().trim().parse().unwrap();
    let round = |status_if_banned| {
        until("the policy has changed", || banned.write() == status_if_banned);
        let (cpu_before, started) = (process_cpu_ms(api_server), Instant::now());
        (0..WRITES).for_each(|_| assert_eq!(honest.write(), 200));
        [process_cpu_ms(api_server) - cpu_before, started.elapsed().as_secs_f64() * 1e3].map(|ms| ms / WRITES as f64)
    };
    let (mut with, mut without) = (Vec::new(), Vec::new());
    for _ in 0..5 {
        with.push(round(403));
        cluster.must("DELETE", POLICY_BINDING, Value::Null);
        without.push(round(200));
        cluster.must("POST", POLICY_BINDING.rsplit_once('/').unwrap().0, binding.clone());
    }
    for (column, what) in ["the API server's CPU", "time"].into_iter().enumerate() {
        let [with, without] = [&with, &without].map(|rounds| median(rounds.iter().map(|it| it[column]).collect()));
        println!(
            "a node's write, {what}: {with:.2} ms with the policy, {without:.2} ms without, so {:+.2} ms",
            with - without
        );
    }
}
