//! The labels that the machines file gives to Nodes.

use std::time::Duration;

use crate::node::rig::{Kubelet, node};
use crate::support::*;

const ROLE: &str = "node-role.kubernetes.io/gpu";

#[test]
#[ignore = "needs tests/run"]
fn a_node_gets_its_labels_keeps_them_as_the_file_says_and_loses_no_others() {
    need!(Kubelet::available());
    let (cluster, lab) = (need!(Cluster::own()), Lab::new());
    lab.certs(&["--machine=gpu-1"]);
    let line = format!("{} gpu-1", lab.identity_of("gpu-1"));
    let machines = lab.write("machines.txt", format!("{line} site=Lyon\nnode gpu-* {ROLE}=\n"));
    let proxy = ApiProxy::to(&cluster);
    let flags = ["--machines", &machines, "--kubeconfig", &cluster.kubeconfig_through(&lab, &proxy.url)];
    let replicas = [(); 3].map(|()| lab.server(&cluster, "x509", &flags));
    node(&lab, &cluster, &replicas[0].url, "gpu-1").finish().succeeds();
    let kubelet = Kubelet::start_with(&lab, "gpu-1", "--node-labels=own=1");
    kubelet.becomes(&cluster, "gpu-1");
    let await_labels = |name: &str, expected: Value| {
        until(&format!("{name} has {expected}"), || {
            let labels = &cluster.node(name).unwrap()["metadata"]["labels"];
            json!([labels["site"], labels[ROLE], labels["own"]]) == expected
        });
    };
    await_labels("gpu-1", json!(["Lyon", "", "1"]));
    cluster.add_node("gpu-joined-otherwise", "True", json!({"labels": {"site": "theirs"}}));
    await_labels("gpu-joined-otherwise", json!(["theirs", "", null]));

    let edit = json!({"metadata": {"labels": {"site": "Paris"}}});
    assert_eq!(Cluster::call(&cluster.as_node("gpu-1"), "PATCH", "/api/v1/nodes/gpu-1", edit).0, 200);
    await_labels("gpu-1", json!(["Lyon", "", "1"]));

    lab.write("machines.txt", format!("{line} site=Nice\n"));
    await_labels("gpu-1", json!(["Nice", null, "1"]));
    await_labels("gpu-joined-otherwise", json!(["theirs", null, null]));

    std::thread::sleep(Duration::from_secs(1));
    proxy.take_calls();
    lab.write("machines.txt", format!("# a remark\n{line} site=Nice\nban settled\n"));
    replicas.iter().for_each(|replica| drop(replica.logs("1 banned")));
    lab.write("machines.txt", format!("{line} site=Nice\n"));
    replicas.iter().for_each(|replica| drop(replica.logs("the ban of settled is lifted")));
    assert!(!proxy.calls().iter().any(|call| call.path.starts_with("/api/v1/nodes/")), "no Node was read or written");
}

#[test]
#[ignore = "needs tests/run"]
fn replicas_with_different_files_do_not_fight() {
    let (cluster, lab) = (need!(Cluster::own()), Lab::new());
    let start = |file| lab.server(&cluster, "x509", &["--machines", &lab.write(file, "node * site=old\n")]);
    let [fresh, _behind] = ["fresh", "behind"].map(start);
    // The start counts as a change of the file, which has to settle first.
    std::thread::sleep(Duration::from_secs(6));
    cluster.add_node("a", "True", json!({}));
    let site = || cluster.node("a").unwrap()["metadata"]["labels"]["site"].clone();
    until("it has the old label", || site() == "old");
    lab.write("fresh", "node * site=new\n");
    fresh.logs("reloaded the machines");
    until("it has the new label", || site() == "new");
    let settled = cluster.node("a");
    std::thread::sleep(Duration::from_secs(7));
    assert_eq!(cluster.node("a"), settled);
}
