//! Real clients, started together.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::load::{DIRECT_CONNECTIONS, burst, direct, in_parallel};
use crate::measure::cpu_ms;
use crate::peer;
use crate::support::*;

/// Returns how many wrote a kubeconfig, `node-N` in the lab, with a token.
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
        let (cluster, lab) = (Cluster::bare().unwrap(), Lab::new());
        let (server, started) = (peer::server(&cluster, &lab), Instant::now());
        let client = |_| lab.client(&cluster, &server.url, "alwaysallow", &["--timeout=30s"]).with_program(&path);
        println!("peer: {} of 100 got a token in {:.1?}", start_together(&lab, 100, &client), started.elapsed());
    }
    for nodes in [10, 500] {
        join_all(&Cluster::own().unwrap(), nodes, "");
    }
    let cluster = Cluster::own().unwrap();
    join_all(&cluster, 5000, "");

    let lab = Lab::new();
    in_parallel(5000, DIRECT_CONNECTIONS, |number| cluster.add_node(&format!("old-{number}"), "True", json!({})));
    let token = lab.authorize(&lab.server(&cluster, "alwaysallow", &[]), "old").token();
    in_parallel(5000, DIRECT_CONNECTIONS, |_| drop(cluster.submit_csr(&token, &CsrShape::kubelet("old"))));
    let (server, started) = (lab.server(&cluster, "alwaysallow", &[]), Instant::now());
    settle(&cluster, 10_000);
    println!(
        "a restart with 5,000 of 10,000 CSRs pending: all issued in {:.1?}, peak {:.1} MiB",
        started.elapsed(),
        server.peak_mib()
    );
    drop(server);

    println!("with 5,000 Nodes and 10,000 CSRs in the cluster:");
    join_all(&cluster, 500, "new-");
    let server = lab.server(&cluster, "alwaysallow", &[]);
    await_quiet(&server);
    burst("ours, P-256", &lab, &server, 500, direct(&cluster, 500, true));
}

/// The driver plays kubelet's part: one CSR for each token.
fn join_all(cluster: &Cluster, nodes: usize, prefix: &str) {
    let (lab, earlier) = (Lab::new(), cluster.csrs().len());
    let server = lab.server(cluster, "alwaysallow", &[]);
    await_quiet(&server);
    let (cpu_before, started) = (cpu_ms(&server), Instant::now());
    let name = |number| format!("{prefix}node-{number}");
    let client =
        |number| lab.client(cluster, &server.url, "alwaysallow", &["--node-name", &name(number), "--timeout=5m"]);
    assert_eq!(start_together(&lab, nodes, &client), nodes);
    let to_tokens = started.elapsed();
    in_parallel(nodes, DIRECT_CONNECTIONS, |number| {
        cluster.submit_csr(&Lab::token_in(&lab.read(&format!("node-{number}"))), &CsrShape::kubelet(&name(number)));
    });
    let to_the_end = settle(cluster, earlier + nodes) - started;
    println!(
        "{nodes:>4} nodes: tokens in {to_tokens:.1?}; all certificates and no token left in {to_the_end:.1?} ({:.1} ms a node); \
         server {:.2} ms CPU a node, peak {:.1} MiB",
        to_the_end.as_secs_f64() * 1e3 / nodes as f64,
        (cpu_ms(&server) - cpu_before) / nodes as f64,
        server.peak_mib(),
    );
}

/// Waits until no token is left and this many certificates exist, each for its token's name.
/// Returns when the last token went.
fn settle(cluster: &Cluster, certificates: usize) -> Instant {
    let any_token =
        "/api/v1/namespaces/kube-system/secrets?limit=1&fieldSelector=type%3Dbootstrap.kubernetes.io%2Ftoken";
    until("no token is left", || cluster.get(any_token).unwrap()["items"] == json!([]));
    let ended = Instant::now();
    let issued = eventually("every certificate is issued", || {
        let csrs = cluster.csrs();
        let decided = csrs.iter().map(|csr| Some((Cluster::decision_in(csr)?, csr["spec"]["groups"].clone())));
        decided.collect::<Option<Vec<_>>>().or_else(|| {
            std::thread::sleep(Duration::from_secs(2));
            None
        })
    });
    assert_eq!(issued.len(), certificates);
    for (decision, groups) in issued {
        let mut groups = groups.as_array().unwrap().iter();
        decision.is_issued_to(groups.find_map(|group| Some(group.as_str()?.split_once(":node:")?.1)).unwrap());
    }
    ended
}

/// A new server first lists the CSRs and tidies up after them.
fn await_quiet(server: &Server) {
    until("the server is idle", || {
        let before = cpu_ms(server);
        std::thread::sleep(Duration::from_millis(2500));
        cpu_ms(server) - before < 5.0
    });
}
