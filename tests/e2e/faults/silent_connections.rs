//! Pooled connections that go silent while new ones work, as in a failover.

use std::time::Duration;

use node_authorizer::base::time::Deadline;
use node_authorizer::net::Http;

use crate::support::*;

/// The server has only the time in which it must issue the token, and one request gets only one try.
#[test]
#[ignore = "needs tests/run"]
fn the_first_request_after_a_failover_gets_its_token_and_then_its_certificate() {
    let (cluster, lab, name) = (need!(Cluster::shared()), Lab::new(), unique("failover"));
    let relay = Relay::delayed(&cluster.url, Duration::from_millis(50));
    let flags = ["--kubeconfig", &cluster.kubeconfig_through(&lab, &relay.url), "--authorization-timeout=8s"];
    let server = lab.server(cluster, "alwaysallow", &flags);
    in_parallel(12, 12, |_| drop(lab.authorize(&server, &unique("warm")).token()));
    assert!(relay.connections() > 4, "the pool has too few connections to show anything");

    relay.silence_existing();
    cluster.redeem(&lab.authorize(&server, &name).token(), &name);
    assert!(relay.lost() > 0);
}

#[test]
fn a_service_that_is_only_slow_is_asked_twice_just_once() {
    let service = Mock::start(|request| {
        std::thread::sleep(Duration::from_millis(if request.path == "/quick" { 0 } else { 3500 }));
        MockReply::new(200, "")
    });
    let http = Http::local(service.url.parse().unwrap()).unwrap();
    for path in ["/quick", "/slow", "/slow-again"] {
        assert_eq!(http.call("GET", path).send(Deadline::after(PATIENCE)).unwrap().status, 200);
    }
    let asked: Vec<_> = service.requests().into_iter().map(|request| request.path).collect();
    assert_eq!(asked, ["/quick", "/slow", "/slow", "/slow-again"]);
}
