//! Each right that the server has beyond tokens, tried for something else. And what a kubelet cannot do to its mark.

use node_authorizer::kube::Api;

use super::alone::{Alone, LIST};
use super::machines_from_cluster::CONFIG_MAPS;
use crate::support::*;

const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
const MARK: &str = "machine.node-restriction.kubernetes.io/00000000000000000000000000000000";

fn status(api: &Api, method: &str, path: &str, body: &Value) -> u16 {
    let path = if method == "GET" { path.to_owned() } else { format!("{path}?dryRun=All") };
    Cluster::call(api, method, &path, body.clone()).0
}

fn marked_node(cluster: &Cluster) -> (String, String) {
    let name = unique("confined");
    let annotations = json!({"node-authorizer/labels": "site=a", "theirs": "1"});
    let labels = json!({MARK: "", "site": "a", "node-role.kubernetes.io/etcd": ""});
    cluster.must(
        "POST",
        "/api/v1/nodes",
        json!({"metadata": {"name": name, "labels": labels, "annotations": annotations}}),
    );
    (format!("/api/v1/nodes/{name}"), name)
}

#[test]
#[ignore = "needs tests/run"]
fn the_server_can_use_its_rights_for_nothing_else() {
    let cluster = &*need!(Alone::cluster());
    let (server, (node, _)) = (cluster.as_token(&cluster.service_account_token()), marked_node(cluster));
    let (list, events) = (LIST.to_owned(), "/api/v1/namespaces/kube-system/events".to_owned());
    let shut_out = |text: &str| json!({"metadata": {"annotations": {"node-authorizer/shut-out": text}}});
    cluster.must("PATCH", LIST, shut_out(" stolen (name)"));
    let with = |mut patch: Value| {
        patch["metadata"]["annotations"]["node-authorizer/shut-out"] = json!(" stolen (name) more");
        patch
    };
    let subject = |kind, name| json!({"subjects": [{"kind": kind, "name": name}]});
    let owner = json!([{"apiVersion": "v1", "kind": "Node", "name": "gone", "uid": "1"}]);
    let about = json!({"kind": "ServiceAccount", "name": "node-authorizer", "namespace": "kube-system"});
    let event = json!({"metadata": {"name": "node-authorizer.test"}, "involvedObject": about, "reason": "JoinRefused"});
    let admin = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"});
    for (method, path, body) in [
        ("PATCH", &node, json!({"spec": {"unschedulable": true}})),
        ("PATCH", &node, json!({"spec": {"taints": [{"key": "a", "effect": "NoExecute"}]}})),
        ("PATCH", &node, json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}})),
        ("PATCH", &node, json!({"metadata": {"labels": {"node-role.kubernetes.io/etcd": null}}})),
        ("PATCH", &node, json!({"metadata": {"annotations": {"theirs": null}}})),
        ("PATCH", &node, json!({"metadata": {"annotations": {"new": "1"}}})),
        ("PATCH", &node, json!({"metadata": {"ownerReferences": owner}})),
        ("PATCH", &node, json!({"metadata": {"finalizers": ["a.example/b"]}})),
        ("PATCH", &format!("{node}/status"), json!({"status": {"phase": "Running"}})),
        ("DELETE", &node, Value::Null),
        ("PATCH", &list, shut_out(" other (name)")),
        ("PATCH", &list, shut_out(" stolen (name)x")),
        ("PATCH", &list, json!({"metadata": {"annotations": null}})),
        ("PATCH", &list, with(json!({"metadata": {"annotations": {"other": "1"}}}))),
        ("PATCH", &list, with(json!({"metadata": {"ownerReferences": owner}}))),
        (
            "PATCH",
            &list,
            with(json!({"metadata": {"labels": {"rbac.authorization.k8s.io/aggregate-to-view": "true"}}})),
        ),
        ("PATCH", &list, with(json!({"rules": [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]}]}))),
        ("PATCH", &LIST.replace("node-authorizer-banned", "view"), with(json!({}))),
        ("GET", &"/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/other".to_owned(), Value::Null),
        ("GET", &"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/a".to_owned(), Value::Null),
        ("PATCH", &"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/a".to_owned(), json!({})),
        ("GET", &CONFIG_MAPS.to_owned(), Value::Null),
        ("GET", &format!("{CONFIG_MAPS}?watch=true&timeoutSeconds=1"), Value::Null),
        ("GET", &format!("{CONFIG_MAPS}?fieldSelector=metadata.name%3Dnode-authorizer"), Value::Null),
        ("PATCH", &format!("{CONFIG_MAPS}/node-authorizer-machines"), json!({})),
        ("DELETE", &format!("{CONFIG_MAPS}/node-authorizer-machines"), Value::Null),
        ("DELETE", &list, Value::Null),
        ("PATCH", &format!("{BINDINGS}/cluster-admin"), subject("User", "system:node:a")),
        ("POST", &BINDINGS.to_owned(), json!({"metadata": {"name": "mine"}, "roleRef": admin})),
        ("GET", &BINDINGS.to_owned(), Value::Null),
        (
            "PATCH",
            &"/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/node-authorizer-banned".to_owned(),
            json!({}),
        ),
        ("POST", &events, event),
        ("POST", &CONFIG_MAPS.to_owned(), json!({"metadata": {"name": "other"}})),
        ("PATCH", &format!("{CONFIG_MAPS}/other"), json!({})),
        ("DELETE", &format!("{CONFIG_MAPS}/node-authorizer-refused"), Value::Null),
        ("GET", &events, Value::Null),
        ("GET", &"/api/v1/namespaces/kube-public/configmaps/other".to_owned(), Value::Null),
        ("GET", &"/api/v1/namespaces/kube-system/configmaps/kubelet-config".to_owned(), Value::Null),
    ] {
        // The policies of a new cluster take a moment to come into force.
        until(&format!("{method} {path} {body} is forbidden"), || status(&server, method, path, &body) == 403);
    }
    for (method, path, body) in [
        (
            "PATCH",
            &node,
            json!({"metadata": {"labels": {"site": null, "b": "1"}, "annotations": {"node-authorizer/labels": "b=1"}}}),
        ),
        ("PATCH", &list, with(json!({}))),
    ] {
        assert!(status(&server, method, path, &body) < 300, "{method} {path} {body}");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_kubelet_cannot_touch_what_the_server_has_noted_on_its_node() {
    // A server with a machines file would remove the record of labels, and removing it again would change nothing.
    let cluster = &*need!(Alone::cluster());
    let (node, name) = marked_node(cluster);
    let kubelet = cluster.as_node(&name);
    for path in [node.clone(), format!("{node}/status")] {
        for change in [
            json!({"labels": {MARK: null}}),
            json!({"labels": {MARK.replace('0', "1"): ""}}),
            json!({"labels": {"set.node-restriction.kubernetes.io/site": "a"}}),
            json!({"labels": {"node.kubernetes.io.set.node-restriction.kubernetes.io/site": "a"}}),
            json!({"annotations": {"node-authorizer/labels": null}}),
            json!({"annotations": {"node-authorizer/labels": "node-role.kubernetes.io/gpu="}}),
            json!({"annotations": {"node-authorizer/machine-1": "aws:i-1"}}),
        ] {
            let patch = json!({"metadata": change});
            until(&format!("{path} {change} is forbidden"), || status(&kubelet, "PATCH", &path, &patch) == 403);
        }
        assert_eq!(status(&kubelet, "PATCH", &path, &json!({"metadata": {"annotations": {"theirs": "2"}}})), 200);
    }
    let forged = json!({"metadata": {"name": "forger", "annotations": {"node-authorizer/labels": "a=1"}}});
    assert_eq!(status(&cluster.as_node("forger"), "POST", "/api/v1/nodes", &forged), 403);
}

#[test]
#[ignore = "needs tests/run"]
fn a_token_can_read_the_kubelet_configuration_and_no_other() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let server = lab.server(cluster, "alwaysallow", &[]);
    let node = cluster.as_token(&lab.authorize(&server, &unique("reader")).token());
    let read = |name| status(&node, "GET", &format!("/api/v1/namespaces/kube-system/configmaps/{name}"), &Value::Null);
    until("the token works", || matches!(read("kubelet-config"), 200 | 404));
    assert_eq!([read("kubeadm-config"), read("")], [403; 2]);
}
