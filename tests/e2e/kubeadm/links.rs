//! Joins over slow, lossy and broken links, and what they cost there.

use std::net::UdpSocket;

use super::rig::*;
use crate::support::*;
use crate::tpm::swtpm::Swtpm;

/// What the packaged unit gives the client.
const UNITS_TIMEOUT: &str = "--timeout=5m";
/// Nobody has this address, and the lab drops what is sent there.
const DEAD_ADDRESS: &str = "198.18.0.255";

#[test]
#[ignore = "needs tests/run"]
fn a_real_kubelet_joins_over_a_satellite_link_after_eight_round_trips() {
    let (cluster, link) = (need!(KubeadmCluster::shared()), need!(Link::up(&["--round-trip=1.2"])));
    let door = cluster.door();
    let machine = door.enrol_behind(cluster, Some(&link));
    door.run_client(&machine, &[]).ends(0, "authorized as");
    let traffic = link.traffic();
    assert!(traffic.round_trips == 8 && traffic.connections <= 4, "{traffic:?}");
    machine.start_kubelet();
}

#[test]
#[ignore = "needs tests/run"]
fn a_challenge_costs_one_round_trip_more_and_no_connection() {
    let (cluster, link) = (need!(KubeadmCluster::shared()), need!(Link::up(&["--round-trip=0.2"])));
    let (tpm, lab) = (need!(Swtpm::start()), Lab::new());
    let machines = lab.write("machines", tpm.enrolment(&unique("tpm")));
    let door = cluster.door_with(&["--authorizer=tpm", "--machines", &machines, "--feature=verify-client-cert=false"]);
    let machine = door.enrol_behind(cluster, Some(&link));
    door.run_client(&machine, &["--authorizer=tpm", "--tpm", &tpm.socket]).ends(0, "authorized as");
    let traffic = link.traffic();
    assert_eq!((traffic.round_trips, traffic.connections), (9, 2));
}

#[test]
#[ignore = "needs tests/run"]
fn a_node_joins_at_two_seconds_a_round_trip_past_two_dead_servers_in_the_default_time() {
    let (cluster, link) = (need!(KubeadmCluster::shared()), need!(Link::up(&["--round-trip=2"])));
    let door = cluster.door();
    let machine = door.enrol_behind(cluster, Some(&link));
    let urls = format!("https://{DEAD_ADDRESS}:1,https://{DEAD_ADDRESS}:2,{}", door.server.url);
    let log = door.run_client(&machine, &["--node-url", &urls, "--timeout=30s"]).ends(0, "authorized as").stderr;
    assert!(!log.contains("will retry"), "{log}");
}

#[test]
#[ignore = "needs tests/run"]
fn a_check_in_with_nothing_to_do_costs_under_15_kilobytes() {
    let (cluster, link) = (need!(KubeadmCluster::shared()), need!(Link::up(&[])));
    let door = cluster.door();
    let machine = door.enrol_behind(cluster, Some(&link));
    let traffic = door.traffic_of_an_idle_check_in(&machine, &link);
    assert!(traffic.connections == 2 && traffic.bytes < 15_000, "{traffic:?}");
}

fn joins_over(flag: &str) {
    let (cluster, link) = (need!(KubeadmCluster::shared()), need!(Link::up(&[flag, "--round-trip=0.05"])));
    let door = cluster.door();
    door.run_client(&door.enrol_behind(cluster, Some(&link)), &[UNITS_TIMEOUT]).ends(0, "authorized as");
}

#[test]
#[ignore = "needs tests/run"]
fn a_node_joins_though_three_packets_in_ten_are_lost() {
    joins_over("--loss=0.3");
}

#[test]
#[ignore = "needs tests/run"]
fn a_node_joins_at_two_kilobytes_a_second() {
    joins_over("--rate=2000");
}

#[test]
#[ignore = "needs tests/run"]
fn a_node_joins_by_names_past_two_silent_name_servers() {
    let cluster = need!(KubeadmCluster::shared());
    let door = cluster.door_with(&["--kubeapi-url=https://kubernetes.default.svc:6443"]);
    let machine = door.enrol(cluster);
    let _silent = ["127.0.54.1:53", "127.0.54.2:53"].map(|address| UdpSocket::bind(address).unwrap());
    serve_dns("127.0.54.3:53", &[cluster.master_address().parse().unwrap()]);
    machine.shell("rm -f /etc/resolv.conf; printf 'nameserver 127.0.54.%s\n' 1 2 3 >/etc/resolv.conf");
    let url = format!("https://authorizer.svc:{}", door.server.port);
    let log = door.run_client(&machine, &["--node-url", &url]).ends(0, "authorized as").stderr;
    assert!(!log.contains("will retry"), "{log}");
    assert_has(&machine.read(TOKEN), "kubernetes.default.svc");

    machine.shell("echo nameserver 127.0.54.4 >/etc/resolv.conf");
    let mut client = door.client_for(&machine, &["--node-url=https://pi.local:10443", "--timeout=2s"]);
    machine.run(client.env("NO_PROXY", ".local")).finish().ends(1, "mDNS is not used");
}

#[test]
#[ignore = "needs tests/run"]
fn a_link_that_loses_large_packets_is_blamed_on_its_mtu() {
    let (cluster, link) = (need!(KubeadmCluster::shared()), need!(Link::up(&["--mtu=600"])));
    let door = cluster.door();
    let failed = door.run_client(&door.enrol_behind(cluster, Some(&link)), &["--timeout=3s"]);
    failed.ends(1, "the connection opened and then stalled; a likely cause is an MTU");
}

/// Each run here is one that systemd would start, for a machine with three servers that has waited for two hours.
fn a_round_of_a_refused_machine_is_cheap(bans_it: bool, reason: &str) {
    /// The first day has at most 760 rounds, as a unit test of the pace shows.
    const BYTES_FOR_A_ROUND: u64 = 5_000_000 / 760;
    let (cluster, link) = (need!(KubeadmCluster::shared()), need!(Link::up(&[])));
    let (tpm, lab) = (need!(Swtpm::start()), Lab::new());
    let line = if bans_it { format!("ban {}", tpm.identity()) } else { "# Nobody yet.".to_owned() };
    let door = cluster.door_with(&["--authorizer=tpm", "--machines", &lab.write("machines", line)]);
    let machine = door.enrol_behind(cluster, Some(&link));
    let urls = [door.server.url.as_str(); 3].join(",");
    let (certificate, key) = (door.lab.file("client.pem"), door.lab.file("client-key.pem"));
    let run = |timeout: &str| {
        let mut client = door.client_for(&machine, &["--authorizer=tpm", "--tpm", &tpm.socket, timeout]);
        client.args(["--node-url", &urls, "--tls-cert", &certificate, "--tls-private-key", &key]);
        client.env("RUNTIME_DIRECTORY", "/run/node-authorizer");
        client
    };
    let its_turn_has_come = || {
        let mut pace: Value = serde_json::from_str(&machine.read("/run/node-authorizer/waiting.json")).unwrap();
        pace["waiting"]["since"] = json!(-7200);
        pace["waiting"]["nextRound"] = json!(0);
        let write = ["-c", r#"printf %s "$0" >/run/node-authorizer/waiting.json"#, &pace.to_string()];
        machine.run(&mut tool("sh", &write)).finish().succeeds();
    };
    let on_the_disk =
        || machine.shell("find /etc/kubernetes /var/lib -not -path '*containerd*' -printf '%p %C@ ' 2>&1 || :");

    assert_has(&machine.run(&mut run("--timeout=5s")).finish().stderr, reason);
    let before = on_the_disk();
    its_turn_has_come();
    link.traffic();
    assert_has(&machine.run(&mut run("--timeout=5s")).finish().stderr, reason);
    let traffic = link.traffic();
    assert!(traffic.connections == 1 && traffic.bytes < BYTES_FOR_A_ROUND, "{traffic:?}");

    // Its next turn is minutes away.
    machine.run(&mut run("--timeout=1s")).finish().ends(1, reason);
    assert_eq!((link.traffic().connections, on_the_disk()), (0, before));

    if bans_it {
        return;
    }
    lab.write("machines", tpm.enrolment(&machine.name));
    door.server.logs("reloaded");
    its_turn_has_come();
    machine.run(&mut run("--timeout=100s")).finish().ends(0, "authorized as");
    assert!(!machine.has("/run/node-authorizer/waiting.json"));
}

#[test]
#[ignore = "needs tests/run"]
fn a_machine_that_waits_to_be_enrolled_costs_little_and_writes_nothing() {
    a_round_of_a_refused_machine_is_cheap(false, "not-enrolled");
}

#[test]
#[ignore = "needs tests/run"]
fn a_banned_machine_costs_little_and_writes_nothing() {
    a_round_of_a_refused_machine_is_cheap(true, "banned");
}
