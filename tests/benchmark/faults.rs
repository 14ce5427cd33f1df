//! How long the server takes to get over ordinary faults. `tests/e2e/faults/` shows that it does.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::load::{burst, token_with_retries};
use crate::measure::server_through;
use crate::progress::{Progress, Stage};
use crate::support::*;

pub fn run() {
    let (cluster, lab) = (Cluster::own().unwrap(), Lab::new());
    for fault in [unread_log, api_errors, silent_pool, hog, restless_file] {
        fault(&cluster, &lab);
    }
}

fn timed(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

fn unread_log(cluster: &Cluster, lab: &Lab) {
    const JOINS: usize = 2000;
    let mut log = UnreadLog::new(lab);
    let mut server = log.server(&mut lab.server_command(cluster, "alwaysallow", &[]));
    let config = Wire::config(lab, Some("client"));
    let seconds =
        in_parallel(JOINS, 32, |number| drop(token_with_retries(&server, &config, &format!("n{number}")).0.unwrap()));
    server.signal(Signal::SIGTERM);
    let to_stop = timed(|| drop(server.wait().succeeds()));
    let mut client = log.attach(&mut lab.lone_client("https://127.0.0.1:9", "alwaysallow", &["--timeout=3s"]));
    let to_give_up = timed(|| assert_eq!(client.start().wait().code, Some(1)));
    println!(
        "nobody reads the log: {JOINS} joins in {seconds:.1} s; SIGTERM takes {to_stop:.1?}; \
         a client with --timeout=3s ends after {to_give_up:.1?}"
    );
}

fn api_errors(cluster: &Cluster, lab: &Lab) {
    let proxy = ApiProxy::to(cluster);
    let server = server_through(cluster, lab, &proxy.url);
    proxy.fail_share(0.1);
    let fails = |number: &usize| {
        std::thread::sleep(Duration::from_millis(50));
        lab.authorize(&server, &format!("tenth-{number}")).status != 200
    };
    println!("10% of API calls get 500: {} of 100 requests fail", (0..100).filter(fails).count());
}

fn silent_pool(cluster: &Cluster, lab: &Lab) {
    let (relay, progress) = (Relay::delayed(&cluster.url, Duration::from_millis(20)), Progress::watch(cluster));
    let server = server_through(cluster, lab, &relay.url);
    in_parallel(32, 32, |number| drop(lab.authorize(&server, &format!("warm-{number}")).token()));
    relay.silence_existing();
    let started = Instant::now();
    lab.client(cluster, &server.url, "alwaysallow", &["--node-name=failover"]).finish().succeeds();
    let to_the_token = started.elapsed();
    let issued = progress.when(&cluster.submit_csr(&lab.token(), &CsrShape::kubelet("failover")), Stage::Issued);
    println!(
        "pooled connections go silent: the token after {to_the_token:.1?}, the certificate after {:.1?}",
        issued - started
    );
}

fn hog(cluster: &Cluster, lab: &Lab) {
    let server = lab.server(cluster, "alwaysallow", &[]);
    let far_away = Relay::delayed(&server.url, Duration::from_millis(600));
    let join = || timed(|| drop(lab.client(cluster, &far_away.url, "alwaysallow", &[]).finish().succeeds()));
    let alone = join();
    let _hog = Hog::start(lab, &server, 450);
    server.logs("out of room");
    println!("one address keeps 450 sockets: a node 600 ms away joins in {:.1?}, and in {alone:.1?} without", join());
    burst("  a NAT's fleet", lab, &server, 500, None);
}

fn restless_file(cluster: &Cluster, lab: &Lab) {
    let server = lab.server(cluster, "alwaysallow", &["--machines", &lab.write("machines", "# nobody")]);
    let (mut version, started) = (None, Instant::now());
    until("the ban is in force", || {
        let due = started.elapsed().as_millis() / 900;
        if version.replace(due) != Some(due) {
            lab.write("machines", format!("# version {due}\nban restless\n"));
        }
        lab.authorize(&server, "restless").status == 403
    });
    println!("a file is replaced every 0.9 s: loaded after {:.1?}", started.elapsed());

    let reloaded = "reloaded the tls configuration";
    let before = server.log().matches(reloaded).count();
    server.signal(Signal::SIGHUP);
    println!("SIGHUP: reloaded after {:.1?}", timed(|| drop(server.logs_times(reloaded, before + 1))));
}
