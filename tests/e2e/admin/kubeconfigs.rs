//! The ways in which the server reaches Kubernetes.

use node_authorizer::base::text::to_base64;

use crate::support::*;

#[test]
#[ignore = "needs tests/run"]
fn a_user_with_a_certificate_needs_grant_user_and_may_come_in_yaml_or_json() {
    let (cluster, lab) = (need!(Cluster::own()), Lab::new());
    let signer = Lab::new();
    for file in ["ca.pem", "ca-key.pem"] {
        signer.write(file, std::fs::read(cluster.file(file)).unwrap());
    }
    signer.issue("user", "rsa:2048", "/CN=master's\\\"-server", Lab::CLIENT_USE, 1);
    let user = "master's\"-server";
    let yaml = format!(
        "apiVersion: v1\r\ncurrent-context: b\r\npreferences: {{}}\r\n\
         contexts:\r\n- {{name: a, context: {{cluster: x, user: x}}}}\r\n- {{name: b, context: {{cluster: c, user: u}}}}\r\n\
         clusters:\r\n- name: c\r\n  cluster:\r\n    server: {}/\r\n    tls-server-name: localhost\r\n    certificate-authority: ca.pem\r\n\
         users:\r\n- name: u\r\n  user: {{client-certificate: user.pem, client-key: ./user-key.pem}}\r\n",
        cluster.url
    );
    let server = Server::listening(&mut lab.server_command(
        &cluster,
        "alwaysallow",
        &["--kubeconfig", &signer.write("files.yaml", yaml)],
    ));
    server.logs(&format!("grant --user={user}"));
    binary(&["grant", "--user", user]).env("KUBECONFIG", cluster.file("admin.kubeconfig")).finish().succeeds();
    lab.await_readiness(&server, 200);
    cluster.redeem(&lab.authorize(&server, "by-files").token(), "by-files");

    let [certificate, key] = ["user.pem", "user-key.pem"].map(|file| to_base64(signer.read(file)));
    for user in [
        json!({"client-certificate-data": certificate, "client-key-data": key}),
        json!({"token": cluster.service_account_token()}),
    ] {
        let file = lab.write("inline.json", cluster.kubeconfig(user).to_string());
        assert_eq!(lab.authorize(&lab.server(&cluster, "alwaysallow", &["--kubeconfig", &file]), "inline").status, 200);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_kubeconfig_that_cannot_be_used_is_named_without_its_secrets() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let valid = cluster.kubeconfig(json!({"token": "hunter2"})).to_string();
    for (text, why) in [
        (cluster.kubeconfig(json!({"exec": {"command": "true"}})).to_string(), "`exec` is not supported"),
        (cluster.kubeconfig(json!("hunter2")).to_string(), "no token and no client certificate"),
        (cluster.kubeconfig(json!({"client-key-data": "hunter2!"})).to_string(), "client-key-data: not valid base64"),
        (valid.replace("https://", "http://"), "https://"),
        (valid.replace(r#""server""#, r#""insecure-skip-tls-verify":true,"server""#), "insecure-skip-tls-verify"),
        (valid.replace(r#""current-context":"it""#, r#""current-context":"gone""#), "no context named"),
        (valid.replace("hunter2\"", "hunter2"), "line"),
    ] {
        let file = lab.write("bad.kubeconfig", text);
        let finished =
            lab.server_command(cluster, "x509", &["--kubeconfig", &file]).finish().ends(2, why).ends(2, &file);
        assert!(!finished.stderr.contains("hunter2"));
    }
}

#[test]
#[ignore = "needs tests/run"]
fn connections_to_the_api_server_are_reused() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let relay = Relay::to(&cluster.url, Flow::Open);
    let server = lab.server(cluster, "alwaysallow", &["--kubeconfig", &cluster.kubeconfig_through(&lab, &relay.url)]);
    for _ in 0..50 {
        lab.authorize(&server, &unique("reuse")).token();
    }
    assert!(relay.connections() < 15, "{} connections", relay.connections());
}

#[test]
#[ignore = "needs tests/run"]
fn in_a_pod_a_rotated_service_account_token_is_picked_up() {
    need!(isolated_root());
    let (cluster, lab) = (need!(Cluster::own()), Lab::new());
    lab.write("token", cluster.service_account_token());
    let mut command = lab.server_command(&cluster, "alwaysallow", &[]);
    command.env_remove("KUBECONFIG");
    let server = Server::ready(&mut cluster.in_pod(&lab, &mut command));
    cluster.redeem(&lab.authorize(&server, "before").token(), "before");

    // A new account of the same name makes the old token worthless.
    let old = cluster.as_token(&lab.read("token"));
    cluster.kubectl(&["-n", "kube-system", "delete", "serviceaccount", "node-authorizer"]).finish().succeeds();
    cluster.grant();
    until("the old token is refused", || Cluster::call(&old, "GET", "/api", Value::Null).0 == 401);
    let mut client = lab.client(&cluster, &server.url, "alwaysallow", &["--node-name=after"]).start();
    client.logs("unavailable");
    lab.write("token", cluster.service_account_token());
    client.wait().succeeds();
    cluster.redeem(&lab.token(), "after");
}
