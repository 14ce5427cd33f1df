//! The server under requests that all arrive at once, each on a new TLS connection.

use std::io::Write;
use std::net::TcpStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crate::measure::{KEY_KINDS, cpu_ms, lab_with};
use crate::peer;
use crate::support::*;

const GIVE_UP_AFTER: Duration = Duration::from_secs(60);
/// Where the API server's throughput is highest.
pub const DIRECT_CONNECTIONS: usize = 32;

/// Does `work` for each number below `count` on `width` threads that start together; returns the seconds.
pub fn in_parallel(count: usize, width: usize, work: impl Fn(usize) + Sync) -> f64 {
    let (start, next) = (Barrier::new(width + 1), AtomicUsize::new(0));
    let started = thread::scope(|scope| {
        for _ in 0..width {
            let lane = || {
                start.wait();
                std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
                    .take_while(|number| *number < count)
                    .for_each(&work);
            };
            thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, lane).unwrap();
        }
        thread::sleep(Duration::from_millis(100));
        let started = Instant::now();
        start.wait();
        started
    });
    started.elapsed().as_secs_f64()
}

/// The two calls behind a token, as the server's own user, with nothing in between. Returns their rate.
pub fn direct(cluster: &Cluster, nodes: usize, reuse_connections: bool) -> f64 {
    let token = cluster.service_account_token();
    let apis: Vec<_> =
        (0..if reuse_connections { 1 } else { nodes }).map(|_| Arc::new(cluster.as_token(&token))).collect();
    let apis = Mutex::new(apis);
    let seconds = in_parallel(nodes, nodes.min(DIRECT_CONNECTIONS), |number| {
        let api = if reuse_connections { apis.lock().unwrap()[0].clone() } else { apis.lock().unwrap().pop().unwrap() };
        assert_eq!(Cluster::call(&api, "GET", &format!("/api/v1/nodes/direct-{number}"), Value::Null).0, 404);
        let id = format!("{:06x}", fastrand::u32(..) >> 8);
        let secret = json!({
            "metadata": {"name": format!("bootstrap-token-{id}-{number}"), "labels": {"app.kubernetes.io/managed-by": "node-authorizer"}},
            "type": "bootstrap.kubernetes.io/token",
            "stringData": {"token-id": id, "token-secret": "0123456789abcdef", "expiration": "2100-01-01T00:00:00Z",
                "usage-bootstrap-authentication": "true", "auth-extra-groups": "system:bootstrappers:node-authorizer"},
        });
        assert_eq!(Cluster::call(&api, "POST", "/api/v1/namespaces/kube-system/secrets", secret).0, 201);
    });
    nodes as f64 / seconds
}

/// Like a node, each asks again after a second or so if it gets no token.
pub fn burst(what: &str, lab: &Lab, server: &Server, nodes: usize, direct_rate: f64) {
    let (config, tokens, retries) = (Wire::config(lab, Some("client")), AtomicUsize::new(0), AtomicUsize::new(0));
    let (idle_mib, cpu_before, started) = (server.peak_mib(), cpu_ms(server), Instant::now());
    let seconds = in_parallel(nodes, nodes, |number| {
        while started.elapsed() < GIVE_UP_AFTER {
            let mut wire = Wire::open(server.port, config.clone(), "127.0.0.1");
            wire.0.get_ref().sock.set_read_timeout(Some(GIVE_UP_AFTER / 2)).unwrap();
            let answer = wire.try_request("POST", &format!("/authorize/burst-{number}"), b"");
            if answer.is_ok_and(|answer| answer.status == 200 && !answer.token().is_empty()) {
                tokens.fetch_add(1, Relaxed);
                return;
            }
            drop(wire);
            retries.fetch_add(1, Relaxed);
            thread::sleep(Duration::from_millis(fastrand::u64(1000..2000)));
        }
    });
    let (tokens, retries) = (tokens.into_inner(), retries.into_inner());
    let rate = tokens as f64 / seconds;
    println!(
        "{what:<15}{tokens:>5} of {nodes:<5}{rate:5.0}/s = {:.2} x direct, {:5.2} ms CPU a token, {idle_mib:4.1} MiB idle, {:5.1} MiB peak, {retries} retries",
        rate / direct_rate,
        (cpu_ms(server) - cpu_before) / tokens as f64,
        server.peak_mib(),
    );
}

/// A control plane that has just started is slow, whoever asks first.
fn warm(cluster: Cluster) -> Cluster {
    in_parallel(300, 8, |_| {
        cluster.must("POST", "/api/v1/namespaces/default/secrets?dryRun=All", json!({"metadata": {"name": "warm"}}));
    });
    thread::sleep(Duration::from_secs(2));
    cluster
}

/// Each run has a new cluster, so that none inherits another's Secrets. Short runs are noisy, so 500 is repeated.
pub fn tokens() {
    for nodes in [10, 500, 500, 500, 5000] {
        let [direct_rate, unpooled] = [true, false].map(|reuse| direct(&warm(Cluster::own().unwrap()), nodes, reuse));
        println!(
            "{:<15}{nodes:>5} of {nodes:<5}{direct_rate:5.0}/s, or {unpooled:.0}/s with a new connection for each",
            "API directly"
        );
        for (label, key_kind) in KEY_KINDS {
            let (cluster, lab) = (warm(Cluster::own().unwrap()), lab_with(key_kind));
            burst(&format!("ours, {label}"), &lab, &lab.server(&cluster, "alwaysallow", &[]), nodes, direct_rate);
            drop(cluster);
            if peer::path().is_some() {
                let cluster = warm(Cluster::bare().unwrap());
                burst(&format!("peer, {label}"), &lab, &peer::server(&cluster, &lab), nodes, direct_rate);
            }
        }
    }
}

pub fn stalls() {
    let (cluster, lab) = (Cluster::own().unwrap(), Lab::new());
    let config = Wire::config(&lab, Some("client"));
    let hello = Wire::hello(&config);
    for (kind, sent) in [
        ("silent", Some(&[][..])),
        ("inside the hello", Some(&hello[..99])),
        ("after the hello", Some(&hello)),
        ("inside the request", None),
    ] {
        let server = lab.server(&cluster, "alwaysallow", &[]);
        let stall = |_| {
            let mut wire = Wire::open(server.port, config.clone(), "127.0.0.1");
            match sent {
                Some(bytes) => TcpStream::write_all(&mut wire.0.get_mut().sock, bytes),
                None => wire.send(b"POST /authorize/a HTTP/1.1\r\n"),
            }
            .map(|()| wire)
        };
        let _stalled: Vec<_> = (0..1000).map(stall).collect();
        let started = Instant::now();
        lab.client(&cluster, &server.url, "alwaysallow", &[]).finish().succeeds();
        println!(
            "1,000 stalled {kind:<19} a join takes {:.0?}; server peak {:.1} MiB",
            started.elapsed(),
            server.peak_mib()
        );
    }
}
