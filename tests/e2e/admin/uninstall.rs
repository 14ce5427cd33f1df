//! `uninstall`, against a real API server.

use node_authorizer::kube::objects::CSRS;

use super::setup::*;
use crate::support::*;

#[test]
#[ignore = "needs tests/run"]
fn no_token_outlives_its_policy_and_a_shut_out_is_not_lifted_by_accident() {
    let (cluster, lab) = (need!(Cluster::bare()), Lab::new());
    as_if_made_by_kubeadm(&cluster);
    std::fs::create_dir(lab.file("setup")).unwrap();
    lab.write("setup/machines", "ban stolen\n");
    install(&cluster, &lab, &FIRST_RUN)
        .args(["--authorizer=alwaysallow", "--set=FEATURES=serving-certificates"])
        .finish()
        .succeeds();
    for file in ["ca.pem", "client.pem", "client-key.pem"] {
        lab.write(file, lab.read(&format!("setup/node/{file}")));
    }
    let server = start_pod(&cluster, &lab);
    let token = lab.authorize(&server, "late").token();
    let shut_out = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/node-authorizer-shut-out";
    until("the ban is a shut-out", || cluster.get(shut_out).unwrap().to_string().contains("system:node:stolen"));
    drop(server);
    cluster.approve_every_bootstrapper();
    let request = cluster.submit_csr(&token, &CsrShape::kubelet("somebody-else"));

    let before = our_objects(&cluster);
    admin(&cluster, &["uninstall"]).finish().ends(2, "would get back in: stolen");
    assert_eq!(our_objects(&cluster), before);

    let mut uninstall = admin(&cluster, &["uninstall", "--force"]).start();
    uninstall.logs("removed ValidatingAdmissionPolicyBinding");
    assert_eq!(Cluster::call(&cluster.as_token(&token), "GET", CSRS, Value::Null).0, 401);
    assert!(cluster.get(&format!("{CSRS}/{request}")).is_none());
    let said = uninstall.wait().succeeds().stderr;
    assert_has(&said, "stolen is no longer shut out");
    assert_has(&said, "left: the ClusterRoleBinding node-authorizer-renewal");
    let left = our_objects(&cluster);
    assert!(left.len() == 1 && left[0].starts_with("ClusterRoleBinding node-authorizer-renewal "), "{left:?}");

    // A joined node's renewal is still approved.
    let renewal = json!({
        "apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest",
        "metadata": {"name": "renewal"}, "spec": CsrShape::kubelet("joined").spec(),
    });
    let as_node = ["--as=system:node:joined", "--as-group=system:nodes", "--validate=false"];
    cluster
        .kubectl(&["create", "-f", &lab.write("renewal.json", renewal.to_string())])
        .args(as_node)
        .finish()
        .succeeds();
    cluster.decision("renewal").is_issued_to("joined");
    assert!(!admin(&cluster, &["uninstall"]).finish().succeeds().stdout.contains("removed"));
}
