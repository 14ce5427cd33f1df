//! The client beside `kubeadm join`, each on blank machines of one cluster that kubeadm made.

use std::io::Read;
use std::process::Command;
use std::time::SystemTime;

use node_authorizer::base::time::Deadline;

use crate::measure::{Cost, median};
use crate::support::*;
use rig::{Door, KubeadmCluster, Machine};

#[allow(dead_code)]
#[path = "../e2e/kubeadm/rig.rs"]
mod rig;

const RUNS: usize = 7;
const RUNS_OVER_A_LINK: usize = 3;

/// Runs on the machine, so that entering it is not counted. It prints when it began, and then the
/// command's seconds of wall, user and system time, and its peak in KiB. Then it starts kubelet,
/// which `kubeadm join` has done by itself.
const MEASURED: &str = r#"TIMEFORMAT='%3R %3U %3S'
    echo "$EPOCHREALTIME"
    { time command time --output=/run/peak --format=%M "$@" &>/run/output; } 2>&1 || { cat /run/output; exit 1; }
    systemctl start kubelet
    cat /run/peak"#;

struct Join {
    /// In seconds since 1970.
    began: f64,
    cost: Cost,
    registered_ms: f64,
}

#[derive(Clone, Copy)]
struct JoinOverLink {
    until_kubelet_ms: f64,
    /// Until kubelet starts.
    traffic: Traffic,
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

/// "Until kubelet" ends where `kubeadm join` starts kubelet, and where our client exits for systemd to do so.
pub fn over_links() {
    let cluster = match KubeadmCluster::own() {
        Ok(cluster) => cluster,
        Err(reason) => return println!("skipped: {reason}"),
    };
    let (door, kubeadm_join) = (cluster.door(), cluster.kubeadm_join());
    let words: Vec<_> = kubeadm_join.split_whitespace().collect();
    for round_trip in [0.0, 0.1, 0.6] {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..RUNS_OVER_A_LINK {
            let [link, other_link] = [(); 2].map(|()| Link::up(&[&format!("--round-trip={round_trip}")]).unwrap());
            let machine = cluster.machine_behind(Some(&link));
            theirs.push(measure_over(&cluster, &link, machine, tool(words[0], &words[1..])));
            let machine = door.enrol_behind(&cluster, Some(&other_link));
            let client = door.client_for(&machine, &[]);
            ours.push(measure_over(&cluster, &other_link, machine, client));
        }
        for (name, mut joins) in [("kubeadm join", theirs), ("client --kubeadm", ours)] {
            joins.sort_by(|one, other| one.until_kubelet_ms.total_cmp(&other.until_kubelet_ms));
            let JoinOverLink { until_kubelet_ms, traffic, .. } = joins[joins.len() / 2];
            let registered_ms = median(joins.iter().map(|join| join.registered_ms).collect());
            println!(
                "{round_trip} s, {name}: until kubelet {until_kubelet_ms:.0} ms, {} round trips, {} connections, \
                 {} bytes; until the Node is registered {registered_ms:.0} ms",
                traffic.round_trips, traffic.connections, traffic.bytes
            );
        }
    }
    traffic_of_a_refused_machine(&cluster);
    traffic_of_a_check_in(&cluster, &door);
}

/// The machine's `systemctl` is wrapped in one that pauses before it starts kubelet, so that the traffic up to that
/// moment can be read.
fn measure_over(cluster: &KubeadmCluster, link: &Link, machine: Machine, command: Command) -> JoinOverLink {
    let [paused, resume] = ["paused", "resume"].map(|name| cluster.file(&format!("{}/{name}", machine.hostname)));
    machine.shell(&format!(
        r#"mv /run/bin/systemctl /run/bin/real-systemctl; mkfifo {paused} {resume}
        cat >/run/bin/systemctl <<'SCRIPT'
#!/bin/bash
if [[ $1 == *start && $2 == kubelet && ! -e /run/has-paused ]]; then
  : >/run/has-paused; echo $EPOCHREALTIME >{paused}; read -r <{resume}
fi
exec real-systemctl "$@"
SCRIPT
        chmod +x /run/bin/systemctl"#
    ));
    link.traffic();
    std::thread::scope(|scope| {
        let at_kubelets_start = scope.spawn(|| {
            let time: f64 = std::fs::read_to_string(&paused).unwrap().trim().parse().unwrap();
            let traffic = link.traffic();
            std::fs::write(&resume, "\n").unwrap();
            (time, traffic)
        });
        let Join { began, registered_ms, .. } = measure(cluster, machine, command);
        let (time, traffic) = at_kubelets_start.join().unwrap();
        JoinOverLink { until_kubelet_ms: (time - began) * 1e3, traffic, registered_ms }
    })
}

/// One round, once the machine knows that it is refused. A unit test of the pace bounds the rounds in a day.
fn traffic_of_a_refused_machine(cluster: &KubeadmCluster) {
    const ROUNDS_IN_THE_FIRST_DAY: u64 = 760;
    let (link, lab) = (Link::up(&[]).unwrap(), Lab::new());
    let door = cluster.door_with(&["--machines", &lab.write("machines", "# Nobody yet.")]);
    let machine = door.enrol_behind(cluster, Some(&link));
    lab.write("machines", format!("ban {}", machine.name));
    door.server.logs("reloaded");
    let run = || door.run_client(&machine, &["--runtime-dir=/run/node-authorizer"]).ends(3, "banned");
    run();
    link.traffic();
    run();
    let bytes = link.traffic().bytes;
    let first_day = (bytes * ROUNDS_IN_THE_FIRST_DAY) as f64 / 1e6;
    println!("a refused machine: {bytes} bytes a round, at most {first_day:.1} MB in its first day");
}

fn traffic_of_a_check_in(cluster: &KubeadmCluster, door: &Door) {
    let link = Link::up(&[]).unwrap();
    let machine = door.enrol_behind(cluster, Some(&link));
    println!("a check-in with nothing to do: {} bytes", door.traffic_of_an_idle_check_in(&machine, &link).bytes);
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
        began,
        cost: Cost { cpu_ms: (user + system) * 1e3, wall_ms: wall * 1e3, peak_mib: peak_kib / 1024.0 },
        registered_ms: (registered - began) * 1e3,
    }
}

fn summarise(joins: &[Join]) -> Join {
    let middle = |of: fn(&Join) -> f64| median(joins.iter().map(of).collect());
    Join {
        began: joins[0].began,
        cost: Cost {
            cpu_ms: middle(|join| join.cost.cpu_ms),
            wall_ms: middle(|join| join.cost.wall_ms),
            peak_mib: joins.iter().map(|join| join.cost.peak_mib).fold(0.0, f64::max),
        },
        registered_ms: middle(|join| join.registered_ms),
    }
}
