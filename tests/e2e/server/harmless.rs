//! The grant's policies change nothing for the cluster's other users.

use super::alone::{Alone, LIST};
use super::bans::is_shut_out;
use crate::support::*;

#[test]
fn no_policy_asks_the_authorizer_which_may_be_a_slow_webhook() {
    let grant = binary(&["grant", "--print", "--serving-certificates"]).finish().succeeds().stdout;
    assert!(grant.contains("request.userInfo") && !grant.contains(" authorizer.") && !grant.contains("!authorizer."));
}

#[test]
#[ignore = "needs tests/run"]
fn what_is_left_of_a_namespace_that_was_removed_by_force_can_be_deleted() {
    let (cluster, name) = (need!(Cluster::shared()), unique("removed"));
    let namespace = format!("/api/v1/namespaces/{name}");
    cluster.must("POST", "/api/v1/namespaces", json!({"metadata": {"name": name}}));
    let pod = json!({"containers": [{"name": "app", "image": "app.invalid/app"}]});
    let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{name}/leases");
    let left =
        [(format!("{namespace}/configmaps"), Value::Null), (format!("{namespace}/pods"), pod), (leases, json!({}))];
    for (collection, spec) in &left {
        let object = json!({"metadata": {"name": "left"}, "spec": spec});
        until("the namespace is usable", || cluster.admin("POST", collection, object.clone()).0 == 201);
    }
    let mut terminating = cluster.must("DELETE", &namespace, Value::Null);
    terminating["spec"]["finalizers"] = json!([]);
    cluster.must("PUT", &format!("{namespace}/finalize"), terminating);
    until("the namespace is gone", || cluster.get(&namespace).is_none());
    left.iter().for_each(|(collection, _)| drop(cluster.must("DELETE", &format!("{collection}/left"), Value::Null)));
}

#[test]
#[ignore = "needs tests/run"]
fn a_full_list_refuses_only_the_names_on_it() {
    let cluster = need!(Alone::cluster());
    let list: String = (0..12_400).map(|number| format!(" retired-{number:05} (name)")).collect();
    cluster.must("PATCH", LIST, json!({"metadata": {"annotations": {"node-authorizer/shut-out": list}}}));
    until("the last name is shut out", || is_shut_out(&cluster, "retired-12399"));
    for innocent in ["retired-1239", "name", "etired-00001", &"n".repeat(235)] {
        assert!(!is_shut_out(&cluster, innocent), "{innocent}");
    }
}
