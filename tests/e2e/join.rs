//! A join from end to end, and the binding of a token to one name.

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn a_machine_gets_a_certificate_for_its_own_name_and_the_token_is_deleted() {
    let (cluster, lab, name) = (need!(Cluster::shared()), Lab::new(), unique("node") + ".example.internal");
    let server = lab.server(cluster, "x509", &["--verbose"]);
    let mut client = lab.machine(cluster, &server.url, &name);
    client.args(["--verbose", "--node-name=another", "--kubelet-env", &lab.file("run/kubelet.env")]);
    let client = client.finish().ends(0, &format!("authorized as {name}"));

    assert_has(&lab.read("run/kubelet.env"), &format!("--hostname-override={name} "));
    assert_eq!(std::fs::metadata(lab.file("bootstrap.kubeconfig")).unwrap().permissions().mode() & 0o777, 0o600);
    let token = lab.token();
    cluster.redeem(&token, &name);
    assert_has(&server.logs("event=csr"), "outcome=approved");

    let service_account_token = std::fs::read_to_string(cluster.file("server.token")).unwrap();
    for secret in [&token[7..], &service_account_token, lab.read("server-key.pem").lines().nth(1).unwrap()] {
        assert!(!client.stderr.contains(secret) && !server.log().contains(secret));
    }
}
