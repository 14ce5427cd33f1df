//! The server in a cluster of 5,000 Nodes that all have labels in the machines file.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::load::{DIRECT_CONNECTIONS, burst};
use crate::measure::Cost;
use crate::storm::await_quiet;
use crate::support::*;

const NODES: usize = 5000;

pub fn run() {
    let (cluster, lab) = (Cluster::own().unwrap(), Lab::new());
    let address = |number| std::net::Ipv4Addr::from(0x0a00_0000 + number as u32);
    in_parallel(NODES, DIRECT_CONNECTIONS, |number| {
        let name = format!("node-{number}");
        let labels =
            json!({"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"});
        let addresses = json!([{"type": "InternalIP", "address": address(number)}]);
        cluster.add_node(&name, "True", json!({"labels": labels, "addresses": addresses}));
    });
    let line = |number| format!("tpm:{number:064x} node-{number} {} rack=r{}\n", address(number), number % 100);
    let machines = (0..NODES).map(line).collect::<String>() + "node node-* node-role.kubernetes.io/worker=\n";

    let proxy = ApiProxy::to(&cluster);
    let flags = [
        "--kubeconfig",
        &cluster.kubeconfig_through(&lab, &proxy.url),
        "--machines",
        &lab.write("machines", &machines),
    ];
    let writes = || proxy.take_calls().iter().filter(|call| call.is_write()).count();
    let (server, started, mut written) = (lab.server(&cluster, "alwaysallow", &flags), Instant::now(), 0);
    until("every Node has its labels", || {
        written += writes();
        written >= NODES
    });
    let took = started.elapsed();
    await_quiet(&server);
    assert_eq!(cluster.get("/api/v1/nodes?labelSelector=%21rack").unwrap()["items"], json!([]));
    println!("labelling {NODES} Nodes: {} writes in {took:.1?}, peak {:.1} MiB", written + writes(), server.peak_mib());
    drop(server);

    let fleet = ["machines", &lab.file("machines"), "--kubeconfig", &cluster.file("admin.kubeconfig")];
    Cost::of(3, || binary(&fleet)).print("machines", None);

    let server = lab.server(&cluster, "alwaysallow", &flags);
    await_quiet(&server);
    println!("a restart: {} writes, idle at {:.1} MiB", writes(), server.peak_mib());

    let reloaded = "reloaded the machines configuration";
    let before = server.log().matches(reloaded).count();
    server.signal(Signal::SIGHUP);
    server.logs_times(reloaded, before + 1);
    lab.write("machines", machines + "# only a comment is new\n");
    server.logs_times(reloaded, before + 2);
    // What a file drops is applied only once it has been quiet for five seconds.
    std::thread::sleep(Duration::from_secs(6));
    await_quiet(&server);
    println!("two reloads that change nothing: {} writes, peak {:.1} MiB", writes(), server.peak_mib());
    drop(server);

    let server = lab.server(&cluster, "alwaysallow", &flags[2..]);
    await_quiet(&server);
    burst("beside them", &lab, &server, 500, None);
}
