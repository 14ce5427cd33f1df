//! A box of boards that have just booted, enrolled by one command.

use std::time::{Duration, Instant};

use crate::load::DIRECT_CONNECTIONS;
use crate::measure::cpu_ms;
use crate::support::*;

const BOARDS: usize = 300;
const TIME_TO_ENROL: Duration = Duration::from_secs(5);
const TIME_TO_JOIN: Duration = Duration::from_secs(60);

pub fn run() {
    let (cluster, lab) = (Cluster::own().unwrap(), Lab::new());
    let empty = json!({"metadata": {"name": "node-authorizer-machines"}, "data": {"machines": "# Nobody yet.\n"}});
    cluster.must("POST", "/api/v1/namespaces/kube-system/configmaps", empty);
    let server = lab.server(&cluster, "key", &["--machines-from-cluster"]);

    let serial = |number: usize| format!("10000000{number:08x}");
    let name = |number: usize| format!("edge-{number}");
    let rows: String =
        (0..BOARDS).map(|number| format!("serial:{},{},site=lyon\r\n", serial(number), name(number))).collect();
    let rows = lab.write("boxes.csv", format!("Serial,Name,Labels\r\n{rows}"));
    let enrol = || binary(&["enrol", "--from", &rows, "--kubeconfig", &cluster.file("admin.kubeconfig")]);

    let boards: Vec<_> = (0..BOARDS).map(|number| Board::new(&lab, &serial(number))).collect();
    let booted = Instant::now();
    // The interval and the timeout are the packaged unit's.
    let boot = |board: &Board| board.client(&cluster, &lab, &server.url, &["--interval=3s", "--timeout=5m"]).start();
    let mut clients: Vec<_> = boards.iter().map(boot).collect();
    until("every board is waiting", || enrol().arg("--dry-run").finish().code == Some(0));
    println!("{BOARDS} boards are listed {:.1?} after the first has booted", booted.elapsed());

    let (cpu_before, started) = (cpu_ms(&server), Instant::now());
    enrol().finish().succeeds();
    let to_enrol = started.elapsed();
    // The driver plays kubelet's part.
    in_parallel(BOARDS, DIRECT_CONNECTIONS, |number| {
        let token = eventually("the board has a token", || boards[number].token());
        cluster.redeem(&token, &name(number));
        cluster.add_node(&name(number), "True", json!({}));
    });
    until("every Node has its label", || {
        cluster.get("/api/v1/nodes?limit=1&labelSelector=site%21%3Dlyon").unwrap()["items"] == json!([])
    });
    let to_join = started.elapsed();
    for client in &mut clients {
        client.wait().succeeds();
    }
    println!(
        "enrol took {to_enrol:.2?}; all had a certificate and a labelled Node after {to_join:.1?}; server {:.2} ms \
         CPU a board, peak {:.1} MiB",
        (cpu_ms(&server) - cpu_before) / BOARDS as f64,
        server.peak_mib(),
    );
    assert!(
        to_enrol < TIME_TO_ENROL && to_join < TIME_TO_JOIN,
        "the targets are {TIME_TO_ENROL:?} and {TIME_TO_JOIN:?}"
    );
}
