//! Many CSRs at once, with an API server that is not next door. These test order and overlap; the benchmark has the times.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use crate::server::alone::Alone;
use crate::support::*;

fn decisions(proxy: &ApiProxy, status: u16) -> usize {
    proxy.calls().iter().filter(|call| is_decision(call) && call.status == status).count()
}

fn is_decision(call: &ApiCall) -> bool {
    call.is_write() && call.path.ends_with("/approval")
}

#[test]
#[ignore = "needs tests/run"]
fn a_new_node_is_decided_before_a_backlog_and_the_backlog_many_at_a_time() {
    const BACKLOG: usize = 400;
    let (cluster, lab) = (need!(Alone::cluster()), Lab::new());
    let token = lab.authorize(&lab.server(&cluster, "alwaysallow", &[]), "old").token();
    in_parallel(BACKLOG, 4, |_| drop(cluster.submit_csr(&token, &CsrShape::kubelet("old"))));

    let (proxy, under_way, most) = (ApiProxy::to(&cluster), AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
    let seen = most.clone();
    proxy.answer_with(move |call| {
        if is_decision(call) {
            seen.fetch_max(under_way.fetch_add(1, SeqCst) + 1, SeqCst);
            std::thread::sleep(Duration::from_secs(2));
            under_way.fetch_sub(1, SeqCst);
        }
        None
    });
    let server = lab.server(&cluster, "alwaysallow", &["--kubeconfig", &cluster.kubeconfig_through(&lab, &proxy.url)]);
    until("the backlog is being worked on", || decisions(&proxy, 200) > 0);

    let csr = cluster.submit_csr(&lab.authorize(&server, "new").token(), &CsrShape::kubelet("new"));
    let before = decisions(&proxy, 200);
    let position = eventually("the new node is decided", || {
        proxy.calls().iter().filter(|call| is_decision(call)).position(|call| call.path.contains(&csr))
    });
    assert!(before < BACKLOG / 2 && position < before + 100, "it was number {position}, and came at {before}");
    assert!(most.load(SeqCst) >= 12, "{most:?} at a time");
}

#[test]
#[ignore = "needs tests/run"]
fn three_replicas_rarely_decide_the_same_csr() {
    const NODES: usize = 90;
    let (cluster, lab) = (need!(Alone::cluster()), Lab::new());
    let proxy = ApiProxy::to(&cluster);
    let relay = Relay::delayed(&proxy.url, Duration::from_millis(50));
    let flags = ["--kubeconfig", &cluster.kubeconfig_through(&lab, &relay.url)];
    let replicas = [(); 3].map(|()| lab.server(&cluster, "alwaysallow", &flags));
    in_parallel(NODES, 9, |number| {
        let name = format!("node-{number}");
        cluster.redeem(&lab.authorize(&replicas[number % 3], &name).token(), &name);
    });
    assert_eq!(decisions(&proxy, 200), NODES);
    assert!(decisions(&proxy, 409) < NODES / 10, "{} conflicts", decisions(&proxy, 409));
}
