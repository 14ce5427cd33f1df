//! The serving certificate that the server issues for itself.

use std::process::Command;

use node_authorizer::pki::Certificate;

use super::alone::Alone;
use crate::support::*;

fn issuing(cluster: &Cluster, lab: &Lab) -> Command {
    let flags = [
        "--tls-ca-cert",
        &lab.file("ca.pem"),
        "--tls-ca-key",
        &lab.file("ca-key.pem"),
        "--tls-san=127.0.0.1,Join.Example.",
    ];
    let mut command = lab.server_command(cluster, "alwaysallow", &flags);
    command.env_remove("TLS_CERT").env_remove("TLS_PRIVATE_KEY");
    command
}

fn names(lab: &Lab, server: &Server) -> Vec<String> {
    let certificate = lab.connect(server, None).server_certificate().unwrap();
    let mut names: Vec<_> = certificate.host_names().iter().map(ToString::to_string).collect();
    names.sort();
    names
}

fn addresses(all: &[&str]) -> Value {
    all.iter().map(|address| json!({"type": "InternalIP", "address": address})).collect()
}

fn add_master(cluster: &Cluster, name: &str, role: &str, all: &[&str]) {
    let labels = json!({format!("node-role.kubernetes.io/{role}"): "false"});
    cluster.add_node(name, "True", json!({"labels": labels, "addresses": addresses(all)}));
}

#[test]
#[ignore = "needs tests/run"]
fn its_names_follow_the_masters_and_nothing_that_a_client_sends() {
    let (cluster, lab) = (need!(Alone::cluster()), Lab::new());
    add_master(&cluster, "a", "control-plane", &["192.0.2.1", "Master-A.Example.", "not a name", "*.example"]);
    cluster.add_node("worker", "True", json!({"addresses": addresses(&["192.0.2.99"])}));
    let relay = Relay::to(&cluster.url, Flow::Held);
    let server = Server::listening(
        issuing(&cluster, &lab).args(["--kubeconfig", &cluster.kubeconfig_through(&lab, &relay.url)]),
    );
    let expect = |masters: &[&str]| {
        let mut expected = [&["127.0.0.1", "join.example"], masters].concat();
        expected.sort();
        until(&format!("the names are {expected:?}"), || names(&lab, &server) == expected);
    };
    assert_eq!(names(&lab, &server), ["127.0.0.1", "join.example"]);
    relay.set(Flow::Open);
    expect(&["192.0.2.1", "master-a.example"]);

    assert!(Wire::open(server.port, Wire::config(&lab, Some("client")), "sni.example").server_certificate().is_none());
    let mut wire = lab.connect(&server, Some("client"));
    wire.send(b"GET /health HTTP/1.1\r\nHost: host.example\r\n\r\n").unwrap();
    wire.receive().unwrap();

    add_master(&cluster, "b", "etcd", &["2001:DB8:0::2"]);
    add_master(&cluster, "c", "master", &["192.0.2.3"]);
    expect(&["192.0.2.1", "master-a.example", "2001:db8::2", "192.0.2.3"]);
    cluster.must("PATCH", "/api/v1/nodes/a/status", json!({"status": {"addresses": addresses(&["192.0.2.11"])}}));
    cluster.must("PATCH", "/api/v1/nodes/b", json!({"metadata": {"labels": null}}));
    cluster.must("DELETE", "/api/v1/nodes/c", Value::Null);
    expect(&["192.0.2.11"]);

    for master in 0..20 {
        let many: Vec<_> = (0..30).map(|number| format!("m{master}-{number}.example")).collect();
        add_master(&cluster, &format!("m{master}"), "etcd", &many.iter().map(String::as_str).collect::<Vec<_>>());
    }
    server.logs("takes only the first 100 of 163 names");
    until("the names are capped", || names(&lab, &server).len() == 100);
    assert!(names(&lab, &server).contains(&"join.example".to_owned()));
    lab.client(&cluster, &server.url, "alwaysallow", &["--node-name=new"]).finish().succeeds();
}

#[test]
#[ignore = "needs tests/run"]
fn it_names_the_cluster_cas_that_it_publishes() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let server = Server::ready(issuing(cluster, &lab).args(["--kubeapi-url", &cluster.url]));
    until("it says where the cluster is", || lab.get(&server, "/cluster").status == 200);
    let ca = node_authorizer::pki::pem::read_certificates(cluster.file("ca.pem").as_ref()).unwrap();
    assert_eq!(lab.connect(&server, None).server_certificate().unwrap().named_cluster_cas(), [ca[0].pin()]);
    lab.await_metric(&server, "node_authorizer_unnamed_cluster_cas 0");
}

#[test]
#[ignore = "needs tests/run"]
fn it_renews_itself_before_it_expires() {
    let (cluster, lab) = (need!(Cluster::shared()), Lab::new());
    let clock = need!(Clock::new(&lab, "+0"));
    let server = Server::ready(&mut clock.drive(&issuing(cluster, &lab)));
    let expiry = || {
        let page = tool("openssl", &["s_client", "-connect", &format!("127.0.0.1:{}", server.port)]).finish().stdout;
        node_authorizer::pki::pem::certificates(page.as_bytes()).unwrap().first().map(Certificate::not_after).unwrap()
    };
    let day = std::time::Duration::from_secs(24 * 3600);
    let first = expiry();
    assert!(first > std::time::SystemTime::now() + day * 29);
    clock.set("+16d");
    until("the certificate is renewed", || expiry() > first + day * 15);
}
