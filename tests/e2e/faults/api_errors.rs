//! An API server that answers some calls with 500.

use crate::support::*;

#[test]
#[ignore = "needs tests/run"]
fn an_error_from_the_api_server_costs_only_the_join_that_met_it() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let (proxy, unlucky, lucky) = (ApiProxy::to(cluster), unique("unlucky"), unique("lucky"));
    cluster.must("POST", "/api/v1/nodes", json!({"metadata": {"name": unlucky}}));
    let server = lab.server(cluster, "alwaysallow", &["--kubeconfig", &cluster.kubeconfig_through(&lab, &proxy.url)]);
    proxy.fail_when(|call| call.path.contains("/nodes/unlucky"));

    lab.authorize(&server, &unlucky).is_refused(503, "unavailable");
    cluster.redeem(&lab.authorize(&server, &lucky).token(), &lucky);
    assert!(proxy.calls().iter().any(|call| call.path.ends_with(&unlucky) && call.status == 500));
}

#[test]
#[ignore = "needs tests/run"]
fn when_a_tenth_of_the_calls_fail_so_do_only_the_joins_that_made_them() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let proxy = ApiProxy::to(cluster);
    let server = lab.server(cluster, "alwaysallow", &["--kubeconfig", &cluster.kubeconfig_through(&lab, &proxy.url)]);
    // In a cluster that has just been made, a server is not ready until the policies are in force.
    let log_of_the_start = server.log();
    proxy.fail_share(0.1);

    // The pauses make this last longer than an outage may, so that checks which fail now and then would show.
    let mut last_join = None;
    for _ in 0..100 {
        let name = unique("tenth");
        proxy.take_calls();
        let answer = lab.authorize(&server, &name);
        if answer.status == 200 {
            last_join = Some((answer.token(), name));
        } else {
            let is_its_own = |call: &ApiCall| call.path.ends_with(&name) || call.path.ends_with("/secrets");
            assert!(proxy.calls().iter().any(|call| call.status == 500 && is_its_own(call)), "{}", answer.body);
        }
        std::thread::sleep(std::time::Duration::from_millis(150));
    }
    let log = server.log();
    assert!(!log[log_of_the_start.len()..].contains("not ready"), "{log}");
    let (token, name) = last_join.unwrap();
    cluster.redeem(&token, &name);
}

#[test]
#[ignore = "needs tests/run"]
fn errors_that_last_make_the_server_unready_until_they_end() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let proxy = ApiProxy::to(cluster);
    let server = lab.server(cluster, "alwaysallow", &["--kubeconfig", &cluster.kubeconfig_through(&lab, &proxy.url)]);
    proxy.fail_share(1.0);
    lab.authorize(&server, &unique("during")).is_refused(503, "unavailable");
    lab.await_readiness(&server, 503);
    assert_eq!(lab.get(&server, "/health").status, 200);

    proxy.heal();
    lab.await_readiness(&server, 200);
    lab.authorize(&server, &unique("after")).token();
}
