//! The server's memory while machines come and go, as under an autoscaler.

use std::time::Duration;

use crate::support::*;

/// The pages that the kernel cannot drop, and those of the binary, in MiB.
fn resident(server: &Server) -> [f64; 2] {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.id())).unwrap();
    ["RssAnon:", "RssFile:"].map(|field| {
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1024.0
    })
}

pub fn run() {
    const ROUND: usize = 1500;
    let (cluster, lab) = (Cluster::own().unwrap(), Lab::new());
    let server = lab.server(&cluster, "alwaysallow", &[]);
    for round in 0..=6 {
        let [own, binary] = resident(&server);
        println!("after {:4} joins: {own:.1} MiB of its own, {binary:.1} MiB of the binary", round * ROUND);
        in_parallel(if round < 6 { ROUND } else { 0 }, 4, |number| {
            let name = format!("node-{round}-{number}");
            cluster.redeem(&lab.authorize(&server, &name).token(), &name);
            cluster.add_node(&name, "True", json!({}));
            std::thread::sleep(Duration::from_millis(20));
            cluster.must("DELETE", &format!("/api/v1/nodes/{name}"), Value::Null);
        });
    }
}
