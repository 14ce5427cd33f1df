//! The approver, with an API server that is not next door.

use std::time::{Duration, Instant};

use crate::builds::{self, Build};
use crate::load::{DIRECT_CONNECTIONS, ROUND_TRIP, token_with_retries};
use crate::measure::{collect_in_parallel, median};
use crate::progress::{Progress, Stage};
use crate::support::*;

const NODES: usize = 300;

pub fn speed() {
    println!("{NODES} nodes, {ROUND_TRIP:?} to the API server");
    for build in builds::all() {
        let cluster = build.cluster();
        let progress = Progress::watch(&cluster);
        for replicas in [1, 3] {
            decide(&build, &cluster, &progress, replicas);
        }
        join_at_once(&build, &cluster, &progress);
    }
}

/// Every node has its token before the clock starts, from the replicas in turn.
fn decide(build: &Build, cluster: &Cluster, progress: &Progress, replicas: usize) {
    let (lab, relay) = (Lab::new(), Relay::delayed(&cluster.url, ROUND_TRIP));
    let servers: Vec<_> = (0..replicas).map(|_| build.server_through(cluster, &lab, &relay.url)).collect();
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
        "{:<9} {replicas} replicas: {:4.0} CSRs decided a second, {} conflicts",
        build.name,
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

fn join_at_once(build: &Build, cluster: &Cluster, progress: &Progress) {
    let (lab, relay) = (Lab::new(), Relay::delayed(&cluster.url, ROUND_TRIP));
    let (server, config) = (build.server_through(cluster, &lab, &relay.url), Wire::config(&lab, Some("client")));
    crate::storm::await_quiet(&server);
    let joins = collect_in_parallel(NODES, NODES, |number| {
        let (name, started) = (format!("at-once-{number}"), Instant::now());
        let token = token_with_retries(&server, &config, &name).0.unwrap();
        (started, cluster.submit_csr(&token, &CsrShape::kubelet(&name)))
    });
    let seconds = joins.iter().map(|(started, csr)| (progress.when(csr, Stage::Issued) - *started).as_secs_f64());
    println!(
        "{:<9} at once: median {:.2} s from the request to the certificate, server peak {:.1} MiB",
        build.name,
        median(seconds.collect()),
        server.peak_mib()
    );
}

/// The release goes first. It works off little of the backlog, which is then filled up again for today's build.
pub fn backlog() {
    const BACKLOG: usize = 5000;
    const GIVE_UP_AFTER: Duration = Duration::from_secs(15);
    let (cluster, lab) = (Cluster::own().unwrap(), Lab::new());
    let (relay, progress) = (Relay::delayed(&cluster.url, Duration::from_millis(20)), Progress::watch(&cluster));
    println!("20 ms to the API server");
    let mut pending: Vec<String> = Vec::new();
    for build in builds::all().iter().rev() {
        let token = lab.authorize(&build.server(&cluster, &lab, &[]), build.name).token();
        pending.retain(|csr| progress.within(Duration::ZERO, csr, Stage::Decided).is_none());
        let submit = |_| cluster.submit_csr(&token, &CsrShape::kubelet(build.name));
        pending.extend(collect_in_parallel(BACKLOG - pending.len(), DIRECT_CONNECTIONS, submit));

        let (server, started) = (build.server_through(&cluster, &lab, &relay.url), Instant::now());
        // The first comes while the server still lists the backlog, and the second while it works on it.
        for when in ["at the start", "two seconds later"] {
            let name = unique("new");
            let (token, submitted) = (lab.authorize(&server, &name).token(), Instant::now());
            let csr = cluster.submit_csr(&token, &CsrShape::kubelet(&name));
            let what = format!("{:<9} a new node behind {BACKLOG} CSRs, {when}", build.name);
            let Some(decided) = progress.within(GIVE_UP_AFTER, &csr, Stage::Decided) else {
                println!("{what}: still pending after {GIVE_UP_AFTER:?}");
                break;
            };
            println!("{what}: decided after {:.2?}", decided - submitted);
            std::thread::sleep(Duration::from_secs(2));
        }
        if build.path == binary_path() {
            let took = progress.when_all(&pending, Stage::Decided) - started;
            println!("{:<9} the whole backlog: {took:.1?}, server peak {:.1} MiB", build.name, server.peak_mib());
        }
    }
}
