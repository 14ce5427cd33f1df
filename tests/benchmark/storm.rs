//! Real clients, started together.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::load::DIRECT_CONNECTIONS;
use crate::measure::{collect_in_parallel, cpu_ms};
use crate::peer;
use crate::progress::{Progress, Stage};
use crate::support::*;

/// Returns how many of the clients got a token. Client N writes its kubeconfig to `node-N` in the lab.
pub fn start_together(lab: &Lab, nodes: usize, client: &dyn Fn(usize) -> Command) -> usize {
    let commands: Vec<_> = (0..nodes).map(client).collect();
    let start = |(number, mut command): (usize, Command)| {
        command.env("KUBECONFIG_BOOTSTRAP", lab.file(&format!("node-{number}"))).env_remove("INTERVAL");
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    let running: Vec<_> = commands.into_iter().enumerate().map(start).collect();
    let has_token = |number| !Lab::token_in(&lab.read(&format!("node-{number}"))).is_empty();
    running
        .into_iter()
        .zip(0..)
        .map(|(mut child, number)| child.wait().unwrap().success() && has_token(number))
        .filter(|joined| *joined)
        .count()
}

pub fn whole_joins() {
    if let Some(path) = peer::path() {
        let (cluster, lab) = (peer::cluster(), Lab::new());
        let (server, started) = (peer::server(&cluster, &lab, &cluster.url), Instant::now());
        let client = |_| lab.client(&cluster, &server.url, "alwaysallow", &["--timeout=30s"]).with_program(&path);
        println!("peer: {} of 100 got a token in {:.1?}", start_together(&lab, 100, &client), started.elapsed());
    }
    let cluster = Cluster::own().unwrap();
    let progress = Progress::watch(&cluster);
    for nodes in [10, 500, 5000] {
        join_all(&cluster, &progress, nodes, &|_| ());
    }
}

/// The DaemonSet gives the server a tenth of a core.
pub fn under_the_cpu_limit() {
    let (is_v2, name) = (Path::new("/sys/fs/cgroup/cgroup.controllers").exists(), unique("node-authorizer-bench"));
    let group = Path::new(if is_v2 { "/sys/fs/cgroup" } else { "/sys/fs/cgroup/cpu" }).join(name);
    if let Err(error) = std::fs::create_dir(&group) {
        return println!("left out, because it needs a cgroup of its own: {error}");
    }
    // Both count microseconds in each tenth of a second.
    std::fs::write(group.join(if is_v2 { "cpu.max" } else { "cpu.cfs_quota_us" }), "10000").unwrap();
    let cluster = Cluster::own().unwrap();
    let limit = |server: &Server| std::fs::write(group.join("cgroup.procs"), server.id().to_string()).unwrap();
    join_all(&cluster, &Progress::watch(&cluster), 500, &limit);
    std::fs::remove_dir(group).unwrap();
}

/// The driver plays kubelet's part: it sends one CSR for each token, and then registers the Node.
fn join_all(cluster: &Cluster, progress: &Progress, nodes: usize, prepare: &dyn Fn(&Server)) {
    let lab = Lab::new();
    let server = lab.server(cluster, "alwaysallow", &[]);
    await_quiet(&server);
    prepare(&server);
    let (cpu_before, started) = (cpu_ms(&server), Instant::now());
    let name = |number| format!("of-{nodes}-{number}");
    let client =
        |number| lab.client(cluster, &server.url, "alwaysallow", &["--node-name", &name(number), "--timeout=5m"]);
    assert_eq!(start_together(&lab, nodes, &client), nodes);
    let to_tokens = started.elapsed();

    let csrs = collect_in_parallel(nodes, DIRECT_CONNECTIONS, |number| {
        cluster.submit_csr(&Lab::token_in(&lab.read(&format!("node-{number}"))), &CsrShape::kubelet(&name(number)))
    });
    let to_certificates = progress.when_all(&csrs, Stage::Issued) - started;

    in_parallel(nodes, DIRECT_CONNECTIONS, |number| {
        Cluster::decision_in(&cluster.csr(&csrs[number])).unwrap().is_issued_to(&name(number));
        cluster.add_node(&name(number), "True", json!({}));
    });
    let any_token =
        "/api/v1/namespaces/kube-system/secrets?limit=1&fieldSelector=type%3Dbootstrap.kubernetes.io%2Ftoken";
    until("no token is left", || cluster.get(any_token).unwrap()["items"] == json!([]));
    let to_the_end = started.elapsed();
    await_quiet(&server);
    println!(
        "{nodes:>4} nodes: tokens in {to_tokens:.1?}, certificates in {to_certificates:.1?}, registered with no token \
         left in {to_the_end:.1?}; server {:.2} ms CPU a node, peak {:.1} MiB",
        (cpu_ms(&server) - cpu_before) / nodes as f64,
        server.peak_mib(),
    );
}

/// Waits until the server has stopped working. A new one first lists the CSRs and Nodes, and tidies up after them.
pub fn await_quiet(server: &Server) {
    until("the server is idle", || {
        let before = cpu_ms(server);
        std::thread::sleep(Duration::from_millis(1500));
        cpu_ms(server) - before < 5.0
    });
}
