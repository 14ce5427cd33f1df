//! A server through which no node could join is not ready.

use crate::support::*;

#[test]
#[ignore = "needs tests/run"]
fn a_server_is_not_ready_while_its_own_certificate_has_expired() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    lab.issue("server", Lab::P256, "/CN=authorizer", Lab::SERVER_USE, 1);
    let clock = need!(Clock::new(&lab, "+0"));
    let server = Server::ready(&mut clock.drive(&lab.server_command(cluster, "x509", &[])));
    assert_eq!(lab.get(&server, "/ready").status, 200);

    // Only the server's clock moves, so the test can still connect.
    clock.set("+2d");
    lab.await_unreadiness(&server, "own certificate expired");
    assert_eq!(lab.get(&server, "/health").status, 200);

    lab.issue("server", Lab::P256, "/CN=authorizer", Lab::SERVER_USE, 30);
    lab.await_readiness(&server, 200);
}

#[test]
#[ignore = "needs tests/run"]
fn a_server_is_not_ready_while_it_cannot_list_csrs() {
    let (cluster, lab, name) = (need!(Cluster::shared()), Lab::new(), unique("unseen"));
    let proxy = ApiProxy::to(cluster);
    proxy.fail_when(|call| call.path.ends_with("/certificatesigningrequests"));
    let flags = ["--kubeconfig", &cluster.kubeconfig_through(&lab, &proxy.url)];
    let server = Server::listening(&mut lab.server_command(cluster, "alwaysallow", &flags));
    assert_eq!(lab.get(&server, "/ready").status, 503);
    lab.await_unreadiness(&server, "cannot list CSRs");
    lab.authorize(&server, &name).is_refused(503, "unavailable");

    proxy.heal();
    lab.await_readiness(&server, 200);
    cluster.redeem(&lab.authorize(&server, &name).token(), &name);

    proxy.fail_when(|call| call.path.ends_with("/certificatesigningrequests"));
    lab.await_unreadiness(&server, "cannot list CSRs");
}
