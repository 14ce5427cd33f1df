//! The client beside `kubeadm join`, each on blank machines of one cluster that kubeadm made.

use std::io::Read;
use std::process::Command;
use std::time::SystemTime;

use node_authorizer::base::time::Deadline;

use crate::measure::{Cost, median};
use crate::support::*;
use rig::{KubeadmCluster, Machine};

#[allow(dead_code)]
#[path = "../e2e/kubeadm/rig.rs"]
mod rig;

const RUNS: usize = 7;

/// Runs on the machine, so that entering it is not counted. It prints when it began, and then the
/// command's seconds of wall, user and system time, and its peak in KiB. Then it starts kubelet,
/// which `kubeadm join` has done by itself.
const MEASURED: &str = r#"TIMEFORMAT='%3R %3U %3S'
    echo "$EPOCHREALTIME"
    { time command time --output=/run/peak --format=%M "$@" &>/run/output; } 2>&1 || { cat /run/output; exit 1; }
    systemctl start kubelet
    cat /run/peak"#;

struct Join {
    cost: Cost,
    registered_ms: f64,
}

pub fn run() {
    let cluster = match KubeadmCluster::own() {
        Ok(cluster) => cluster,
        Err(reason) => return println!("skipped: {reason}"),
    };
    let (door, kubeadm_join) = (cluster.door(), cluster.kubeadm_join());
    let words: Vec<_> = kubeadm_join.split_whitespace().collect();
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..RUNS {
        theirs.push(measure(&cluster, cluster.machine(), tool(words[0], &words[1..])));
        let machine = door.enrol(&cluster);
        let client = door.client_for(&machine, &[]);
        ours.push(measure(&cluster, machine, client));
    }

    let (ours, theirs) = (summarise(&ours), summarise(&theirs));
    let kubeadm = std::fs::metadata(format!("{}/kubeadm", std::env::var("KUBE_BIN").unwrap())).unwrap();
    println!("binary, kubeadm {}: {} bytes", cluster.on_master("kubeadm version -o short").trim(), kubeadm.len());
    theirs.cost.print("kubeadm join", None);
    ours.cost.print("client --kubeadm", Some(("kubeadm join", theirs.cost)));
    println!("memory: {:.2} x that of kubeadm join", ours.cost.peak_mib / theirs.cost.peak_mib);
    println!(
        "until the Node is registered: kubeadm join {:.0} ms, ours {:.0} ms = {:.2} x",
        theirs.registered_ms,
        ours.registered_ms,
        ours.registered_ms / theirs.registered_ms
    );
}

/// The machine ends here, so that its kubelet cannot answer the health check of the next `kubeadm join`.
fn measure(cluster: &KubeadmCluster, machine: Machine, mut command: Command) -> Join {
    let (admin, path) =
        (cluster.admin(), format!("/api/v1/nodes?watch=true&fieldSelector=metadata.name={}", machine.name));
    let mut events = admin.call("GET", &path).stream(Deadline::after(PATIENCE), PATIENCE).unwrap().1;
    let mut measured = machine.run(&mut command.under(&["bash", "-ec", MEASURED, "measured"]));
    let (report, registered) = std::thread::scope(|scope| {
        let report = scope.spawn(|| measured.finish().succeeds().stdout);
        events.read_exact(&mut [0]).unwrap();
        let registered = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        (report.join().unwrap(), registered)
    });
    let numbers: Vec<f64> = report.split_whitespace().map(|word| word.parse().unwrap()).collect();
    let [began, wall, user, system, peak_kib] = numbers[..] else { panic!("{report}") };
    Join {
        cost: Cost { cpu_ms: (user + system) * 1e3, wall_ms: wall * 1e3, peak_mib: peak_kib / 1024.0 },
        registered_ms: (registered - began) * 1e3,
    }
}

fn summarise(joins: &[Join]) -> Join {
    let middle = |of: fn(&Join) -> f64| median(joins.iter().map(of).collect());
    Join {
        cost: Cost {
            cpu_ms: middle(|join| join.cost.cpu_ms),
            wall_ms: middle(|join| join.cost.wall_ms),
            peak_mib: joins.iter().map(|join| join.cost.peak_mib).fold(0.0, f64::max),
        },
        registered_ms: middle(|join| join.registered_ms),
    }
}
