//! The server under requests that all arrive at once, each on a new TLS connection.

use std::io::Write;
use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rustls::ClientConfig;

use crate::measure::{KEY_KINDS, collect_in_parallel, cpu_ms, lab_with, server_through};
use crate::peer;
use crate::support::*;

pub const ROUND_TRIP: Duration = Duration::from_millis(50);
const GIVE_UP_AFTER: Duration = Duration::from_secs(30);
/// The API server's throughput is highest with about this many connections.
pub const DIRECT_CONNECTIONS: usize = 32;

/// The call behind a token, as the server's own user, with nothing in between. Returns their rate.
pub fn direct(cluster: &Cluster, nodes: usize, reuse_connections: bool) -> f64 {
    let token = cluster.service_account_token();
    let apis: Vec<_> =
        (0..if reuse_connections { 1 } else { nodes }).map(|_| Arc::new(cluster.as_token(&token))).collect();
    let apis = Mutex::new(apis);
    let seconds = in_parallel(nodes, nodes.min(DIRECT_CONNECTIONS), |number| {
        let api = if reuse_connections { apis.lock().unwrap()[0].clone() } else { apis.lock().unwrap().pop().unwrap() };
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

/// Like a node, it asks again after a second or so if it gets no token. It also returns how often it did.
pub fn token_with_retries(server: &Server, config: &Arc<ClientConfig>, name: &str) -> (Option<String>, usize) {
    let (started, mut retries) = (Instant::now(), 0);
    while let Some(left) = GIVE_UP_AFTER.checked_sub(started.elapsed()) {
        let mut wire = Wire::open(server.port, config.clone(), "127.0.0.1");
        wire.0.get_ref().sock.set_read_timeout(Some(left)).unwrap();
        match wire.try_request("POST", &format!("/authorize/{name}"), b"") {
            Ok(answer) if answer.status == 200 && !answer.token().is_empty() => return (Some(answer.token()), retries),
            _ => drop(wire),
        }
        retries += 1;
        thread::sleep(Duration::from_millis(fastrand::u64(1000..2000)));
    }
    (None, retries)
}

pub fn burst(what: &str, lab: &Lab, server: &Server, nodes: usize, direct_rate: Option<f64>) {
    let (config, prefix) = (Wire::config(lab, Some("client")), unique("burst"));
    let (idle_mib, cpu_before) = (server.peak_mib(), cpu_ms(server));
    let outcomes = collect_in_parallel(nodes, nodes, |number| {
        let started = Instant::now();
        let (token, retries) = token_with_retries(server, &config, &format!("{prefix}-{number}"));
        (started, Instant::now(), token.is_some(), retries)
    });
    let took = outcomes.iter().map(|it| it.1).max().unwrap() - outcomes.iter().map(|it| it.0).min().unwrap();
    let tokens = outcomes.iter().filter(|it| it.2).count();
    let rate = tokens as f64 / took.as_secs_f64();
    println!(
        "{what:<19}{tokens:>5} of {nodes:<5}{rate:5.0}/s{}, {:5.2} ms CPU a token, {idle_mib:4.1} MiB before, {:5.1} MiB peak, {} retries",
        direct_rate.map_or(String::new(), |direct| format!(" = {:.2} x direct", rate / direct)),
        (cpu_ms(server) - cpu_before) / tokens as f64,
        server.peak_mib(),
        outcomes.iter().map(|it| it.3).sum::<usize>(),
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

/// Deletes a run's tokens, so that the next run does not inherit them.
fn tidy(cluster: &Cluster) {
    cluster.must("DELETE", "/api/v1/namespaces/kube-system/secrets", Value::Null);
}

/// Short runs are noisy, so 500 is repeated.
pub fn tokens() {
    let [p256, rsa] = KEY_KINDS;
    compare(&[(10, p256), (500, p256), (500, p256), (500, p256), (500, rsa), (5000, p256)], None);
}

pub fn tokens_from_afar() {
    for round_trip in [Duration::from_millis(20), ROUND_TRIP] {
        println!("{round_trip:?} to the API server");
        compare(&[(500, KEY_KINDS[0]); 3], Some(round_trip));
    }
}

/// We and the peer take turns, so that noise falls on both.
fn compare(rounds: &[(usize, (&str, &str))], round_trip: Option<Duration>) {
    let ours = &warm(Cluster::own().unwrap());
    let peers_cluster = peer::path().map(|_| warm(peer::cluster()));
    for &(nodes, (label, key_kind)) in rounds {
        let lab = lab_with(key_kind);
        let direct_rate = round_trip.is_none().then(|| {
            let [pooled, unpooled] = [direct(ours, nodes, true), direct(ours, nodes.min(500), false)];
            println!("the API server directly: {pooled:.0}/s, or {unpooled:.0}/s with a new connection for each");
            pooled
        });
        let run = |name: &str, cluster: &Cluster, start: &dyn Fn(&str) -> Server| {
            tidy(cluster);
            let relay = round_trip.map(|round_trip| Relay::delayed(&cluster.url, round_trip));
            let server = start(relay.as_ref().map_or(&cluster.url, |relay| &relay.url));
            // A server that has just started still checks its rights and lists what it watches.
            thread::sleep(Duration::from_millis(500) + 40 * round_trip.unwrap_or_default());
            burst(&format!("{name}, {label}"), &lab, &server, nodes, direct_rate);
        };
        run("ours", ours, &|url| server_through(ours, &lab, url));
        if let Some(cluster) = &peers_cluster {
            run("peer", cluster, &|url| peer::server(cluster, &lab, url));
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
