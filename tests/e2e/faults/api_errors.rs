//! An API server that answers some calls with 500.

use crate::support::*;

#[test]
#[ignore = "needs tests/run"]
fn an_error_from_the_api_server_costs_only_the_join_that_met_it() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let proxy = ApiProxy::to(cluster);
    let server = lab.server(cluster, "alwaysallow", &["--kubeconfig", &cluster.kubeconfig_through(&lab, &proxy.url)]);
    let (unlucky, lucky) = (unique("unlucky"), unique("lucky"));
    proxy.fail_when(|call| call.path.contains("/nodes/unlucky"));

    lab.authorize(&server, &unlucky).is_refused(503, "unavailable");
    cluster.redeem(&lab.authorize(&server, &lucky).token(), &lucky);
    assert!(proxy.calls().iter().any(|call| call.path.ends_with(&unlucky) && call.status == 500));
}
