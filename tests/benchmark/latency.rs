//! The approver, with an API server that is not next door.

use std::time::{Duration, Instant};

use crate::load::{DIRECT_CONNECTIONS, ROUND_TRIP, token_with_retries};
use crate::measure::{collect_in_parallel, median, server_through};
use crate::progress::{Progress, Stage};
use crate::support::*;

const NODES: usize = 300;

pub fn speed() {
    println!("{NODES} nodes, {ROUND_TRIP:?} to the API server");
    let cluster = Cluster::own().unwrap();
    let progress = Progress::watch(&cluster);
    [1, 3].into_iter().for_each(|replicas| decide(&cluster, &progress, replicas));
    join_at_once(&cluster, &progress);
    [1, 3, 1, 3, 1, 3].into_iter().for_each(|replicas| start_with_a_backlog(&cluster, &progress, replicas));
}

/// The replicas start together, and none of them issued the tokens. The clock starts at the first decision.
fn start_with_a_backlog(cluster: &Cluster, progress: &Progress, replicas: usize) {
    const WAITING: usize = 200;
    cluster
        .kubectl(&["delete", "--raw", "/apis/certificates.k8s.io/v1/certificatesigningrequests"])
        .finish()
        .succeeds();
    let (lab, relay, name) = (Lab::new(), Relay::delayed(&cluster.url, ROUND_TRIP), unique("waiting"));
    let token = lab.authorize(&lab.server(cluster, "alwaysallow", &[]), &name).token();
    let csrs =
        collect_in_parallel(WAITING, DIRECT_CONNECTIONS, |_| cluster.submit_csr(&token, &CsrShape::kubelet(&name)));
    let flags = ["--kubeconfig", &cluster.kubeconfig_through(&lab, &relay.url)];
    let _servers: Vec<_> = (0..replicas).map(|_| lab.server_command(cluster, "alwaysallow", &flags).start()).collect();
    let times: Vec<_> = csrs.iter().map(|csr| progress.when(csr, Stage::Decided)).collect();
    let took = *times.iter().max().unwrap() - *times.iter().min().unwrap();
    println!(
        "{replicas} replicas start with {WAITING} CSRs waiting: {:4.0} decided a second",
        WAITING as f64 / took.as_secs_f64()
    );
    progress.when_all(&csrs, Stage::Issued);
}

/// Every node has its token before the clock starts, from the replicas in turn.
fn decide(cluster: &Cluster, progress: &Progress, replicas: usize) {
    let (lab, relay) = (Lab::new(), Relay::delayed(&cluster.url, ROUND_TRIP));
    let servers: Vec<_> = (0..replicas).map(|_| server_through(cluster, &lab, &relay.url)).collect();
    let name = |number| format!("of-{replicas}-{number}");
    let tokens = collect_in_parallel(NODES, DIRECT_CONNECTIONS, |number| {
        lab.authorize(&servers[number % replicas], &name(number)).token()
    });
    let conflicts_before = conflicts(cluster);
    let submitted = collect_in_parallel(NODES, DIRECT_CONNECTIONS, |number| {
        (Instant::now(), cluster.submit_csr(&tokens[number], &CsrShape::kubelet(&name(number))))
    });
    let (times, csrs): (Vec<_>, Vec<_>) = submitted.into_iter().unzip();
    let took = progress.when_all(&csrs, Stage::Decided) - times.into_iter().min().unwrap();
    progress.when_all(&csrs, Stage::Issued);
    println!(
        "{replicas} replicas: {:4.0} CSRs decided a second, {} conflicts",
        NODES as f64 / took.as_secs_f64(),
        conflicts(cluster) - conflicts_before
    );
}

/// How many decisions the API server has answered with 409, by its own count.
fn conflicts(cluster: &Cluster) -> u64 {
    let metrics = cluster.kubectl(&["get", "--raw", "/metrics"]).finish().succeeds().stdout;
    let is_conflict =
        |line: &&str| line.starts_with(r#"apiserver_request_total{code="409""#) && line.contains(r#""approval""#);
    metrics.lines().filter(is_conflict).map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

fn join_at_once(cluster: &Cluster, progress: &Progress) {
    let (lab, relay) = (Lab::new(), Relay::delayed(&cluster.url, ROUND_TRIP));
    let (server, config) = (server_through(cluster, &lab, &relay.url), Wire::config(&lab, Some("client")));
    crate::storm::await_quiet(&server);
    let joins = collect_in_parallel(NODES, NODES, |number| {
        let (name, started) = (format!("at-once-{number}"), Instant::now());
        let token = token_with_retries(&server, &config, &name).0.unwrap();
        (started, cluster.submit_csr(&token, &CsrShape::kubelet(&name)))
    });
    let seconds = joins.iter().map(|(started, csr)| (progress.when(csr, Stage::Issued) - *started).as_secs_f64());
    println!(
        "at once: median {:.2} s from the request to the certificate, server peak {:.1} MiB",
        median(seconds.collect()),
        server.peak_mib()
    );
}

pub fn backlog() {
    const BACKLOG: usize = 5000;
    let (cluster, lab) = (Cluster::own().unwrap(), Lab::new());
    let (relay, progress) = (Relay::delayed(&cluster.url, Duration::from_millis(20)), Progress::watch(&cluster));
    println!("20 ms to the API server");
    let token = lab.authorize(&lab.server(&cluster, "alwaysallow", &[]), "old").token();
    let pending =
        collect_in_parallel(BACKLOG, DIRECT_CONNECTIONS, |_| cluster.submit_csr(&token, &CsrShape::kubelet("old")));

    let (server, started) = (server_through(&cluster, &lab, &relay.url), Instant::now());
    // The first comes while the server still lists the backlog, and the second while it works on it.
    for when in ["at the start", "two seconds later"] {
        let name = unique("new");
        let (token, submitted) = (lab.authorize(&server, &name).token(), Instant::now());
        let decided = progress.when(&cluster.submit_csr(&token, &CsrShape::kubelet(&name)), Stage::Decided);
        println!("a new node behind {BACKLOG} CSRs, {when}: decided after {:.2?}", decided - submitted);
        std::thread::sleep(Duration::from_secs(2));
    }
    let took = progress.when_all(&pending, Stage::Decided) - started;
    println!("the whole backlog: {took:.1?}, server peak {:.1} MiB", server.peak_mib());
}
