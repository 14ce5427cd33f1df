//! A machine that has lost its credentials gets its name back once its Lease has lapsed, and no sooner.

use std::time::{Duration, Instant};

use super::alone::Alone;
use crate::node::rig::{Kubelet, node};
use crate::support::*;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

/// The lab has no node lifecycle controller, so the Node stays Ready throughout.
#[test]
#[ignore = "needs tests/run"]
fn a_real_kubelet_that_lost_its_disk_is_back_while_its_node_is_still_ready() {
    need!(Kubelet::available());
    let (cluster, lab) = (need!(Alone::cluster()), Lab::new());
    let replicas = [(); 2].map(|()| lab.server(&cluster, "x509", &[]));
    node(&lab, &cluster, &replicas[0].url, "diskless").finish().succeeds();
    let kubelet = Kubelet::start(&lab, "diskless");
    kubelet.becomes(&cluster, "diskless");
    let renewal = || cluster.get(&format!("{LEASES}/diskless")).map(|mut lease| lease["spec"]["renewTime"].take());
    let first = eventually("kubelet has made its Lease", renewal);
    drop(kubelet);
    lab.authorize_machine(&replicas[1], "diskless").is_refused(409, "name-in-use");

    std::fs::remove_dir_all(lab.file("pki")).unwrap();
    std::fs::remove_file(lab.file("kubelet.kubeconfig")).unwrap();
    node(&lab, &cluster, &replicas[1].url, "diskless").finish().ends(0, "authorized");
    let last = renewal().unwrap();
    let _kubelet = Kubelet::start(&lab, "diskless");
    until("the new kubelet renews the Lease", || renewal().is_some_and(|time| time != first && time != last));
    let events = cluster.get("/api/v1/namespaces/kube-system/events").unwrap()["items"].take();
    let types: Vec<_> = events.as_array().unwrap().iter().map(|event| &event["type"]).collect();
    assert!(!types.is_empty() && types.iter().all(|kind| *kind == "Normal"), "{events}");
}

#[test]
#[ignore = "needs tests/run"]
fn a_lease_counts_by_the_api_servers_clock_and_only_for_the_nodes_own_machine() {
    let (cluster, lab, [behind, taken]) = (need!(Cluster::shared()), Lab::new(), ["behind", "taken"].map(unique));
    let other_machine = json!({format!("machine.node-restriction.kubernetes.io/{:032}", 1): "1"});
    for (name, labels) in [(&behind, Value::Null), (&taken, other_machine)] {
        cluster.add_node(name, "True", json!({"labels": labels}));
        let lease = json!({"metadata": {"name": name}, "spec": {"leaseDurationSeconds": 16}});
        assert_eq!(Cluster::call(&cluster.as_node(name), "POST", LEASES, lease).0, 201);
    }
    let (server, started) = (lab.server(cluster, "x509", &[]), Instant::now());
    // For longer than two renewals, a kubelet whose clock is years behind keeps renewing.
    for number in (0..1000).take_while(|_| started.elapsed() < Duration::from_secs(10)) {
        let renewal = json!({"spec": {"renewTime": format!("2001-01-01T00:00:00.{number:06}Z")}});
        assert_eq!(Cluster::call(&cluster.as_node(&behind), "PATCH", &format!("{LEASES}/{behind}"), renewal).0, 200);
        lab.authorize_machine(&server, &behind).is_refused(409, "name-in-use");
        std::thread::sleep(Duration::from_millis(500));
    }
    let answer = eventually("the Lease has lapsed", || {
        Some(lab.authorize_machine(&server, &behind)).filter(|it| it.status == 200)
    });
    lab.authorize_machine(&server, &taken).is_refused(409, "name-in-use");
    // Another replica decides the CSR.
    let _other = lab.server(cluster, "x509", &[]);
    drop(server);
    cluster.redeem(&answer.token(), &behind);
}
