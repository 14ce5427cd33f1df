//! Today's binary together with the last release, in each mix that an upgrade passes through.

use std::path::Path;

use crate::support::*;

fn released_server(released: &Path, cluster: &Cluster, lab: &Lab, source: &str) -> Server {
    Server::ready(&mut lab.server_command(cluster, source, &[]).with_program(released))
}

#[test]
#[ignore = "needs tests/run"]
fn the_released_client_joins_through_todays_server() {
    let (released, cluster, lab) = (need!(released_binary()), need!(Cluster::shared()), Lab::new());
    let (server, name) = (lab.server(cluster, "x509", &[]), unique("old-image"));
    lab.machine(cluster, &server.url, &name).with_program(released).finish().succeeds();
    cluster.redeem(&lab.token(), &name);
}

#[test]
#[ignore = "needs tests/run"]
fn an_upgrade_that_restarts_the_servers_before_the_new_grant_stops_no_join() {
    let (released, cluster, lab) = (need!(released_binary()), need!(Cluster::bare()), Lab::new());
    cluster.grant_with(&released);
    let join = |server: &Server, name: &str| {
        lab.machine(&cluster, &server.url, name).finish().succeeds();
        lab.token()
    };

    // Today's client joins through the released server, and today's server redeems a token that the other left.
    let old = released_server(&released, &cluster, &lab, "x509");
    cluster.redeem(&join(&old, "new-client"), "new-client");
    let left_over = join(&old, "left-over");
    drop(old);
    let new = lab.server(&cluster, "x509", &[]);
    cluster.redeem(&left_over, "left-over");

    cluster.redeem(&join(&new, "old-grant"), "old-grant");
    assert_eq!(lab.get(&new, "/ready").status, 200);
    assert_has(&new.logs("stay off"), "node-authorizer grant");
    assert_eq!(new.log().matches(" ERROR ").count(), 1, "{}", new.log());
    let features_off = || {
        let metrics = lab.get(&new, "/metrics").body;
        metrics.lines().filter(|line| line.starts_with("node_authorizer_feature_off") && line.ends_with(" 1")).count()
    };
    assert!(features_off() > 0);

    // What was off comes on with the new grant, and needs no restart.
    cluster.grant();
    until("no feature is off", || features_off() == 0);
    cluster.redeem(&join(&new, "new-grant"), "new-grant");
}

#[test]
#[ignore = "needs tests/run"]
fn the_released_server_is_ready_under_todays_grant() {
    let (released, cluster, lab) = (need!(released_binary()), need!(Cluster::bare()), Lab::new());
    cluster.grant_with(&released);
    let running = released_server(&released, &cluster, &lab, "alwaysallow");
    cluster.grant();
    let restarted = released_server(&released, &cluster, &lab, "alwaysallow");
    for (server, name) in [(&running, "running"), (&restarted, "restarted")] {
        cluster.redeem(&lab.authorize(server, name).token(), name);
        assert_eq!(lab.get(server, "/ready").status, 200);
    }

    // During a rolling upgrade, a released replica may be the one that sees the CSR for a token of today's.
    let token = lab.authorize(&lab.server(&cluster, "alwaysallow", &[]), "rolling").token();
    cluster.redeem(&token, "rolling");
}
