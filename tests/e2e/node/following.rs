//! A node that gets the cluster's address and CA from the server.

use std::process::Command;

use node_authorizer::kube::kubeconfig::Access;
use node_authorizer::pki::pem;

use super::client::{TOKEN, grant};
use super::rig::*;
use crate::support::*;

/// A server that says this of the cluster, and grants the name `n`.
fn saying(lab: &Lab, url: &str, bundle: &str) -> Mock {
    let info = json!({"Server": url, "CertificateAuthority": bundle});
    Mock::start_tls(
        lab,
        move |request| if request.path == "/cluster" { MockReply::json(200, &info) } else { grant("n", TOKEN) },
    )
}

#[track_caller]
fn assert_uses(lab: &Lab, kubeconfig: &str, url: &str, bundle: &str) {
    let access = Access::read(lab.file(kubeconfig).as_ref()).unwrap();
    assert_eq!(access.server.to_string(), url);
    assert_eq!(pem::encode_certificates(&access.roots.unwrap()).unwrap(), bundle);
}

fn lone_follower(lab: &Lab, url: &str, more: &[&str]) -> Command {
    let mut client = lab.lone_client(url, "alwaysallow", &["--node-name=n"]);
    client.env_remove("KUBEAPI_URL").args(more);
    client
}

#[test]
fn no_token_is_asked_for_until_the_cluster_is_known_and_answers() {
    let (lab, other) = (Lab::new(), Lab::new());
    let (api_server, ca) = (Mock::start_tls(&lab, |_| MockReply::new(200, "{}")), lab.read("ca.pem"));
    for (url, bundle, flags, why) in [
        (NOWHERE, &*ca, &[][..], "does not answer; correct the server's --kubeapi-url"),
        (&api_server.url, &ca, &["--kubeapi-ca", &other.file("ca.pem")], "under the CA in --kubeapi-ca"),
        (&api_server.url.replace("https", "http"), &ca, &[], "must start with https://"),
        (&api_server.url, "", &[], "holds no PEM certificate"),
    ] {
        let server = saying(&lab, url, bundle);
        lone_follower(&lab, &server.url, flags).start().logs(why);
        assert!(server.requests().iter().all(|request| request.path == "/cluster"));
    }
    let lying = saying(&lab, &api_server.url, &other.read("ca.pem"));
    lone_follower(&lab, &lying.url, &["--kubeapi-ca", &lab.file("ca.pem")]).finish().ends(0, "authorized");
    assert_uses(&lab, "bootstrap.kubeconfig", &api_server.url, &ca);
}

#[test]
fn behind_a_released_server_a_node_needs_the_address_from_its_flags_or_its_kubeconfig() {
    let lab = Lab::new();
    let api_server = Mock::start_tls(&lab, |_| MockReply::new(200, "{}"));
    let released =
        Mock::start_tls(
            &lab,
            |request| if request.path == "/cluster" { MockReply::new(404, "") } else { grant("n", TOKEN) },
        );
    lone_follower(&lab, &released.url, &[]).finish().ends(2, "upgrade it, or give this node --kubeapi-url");
    lab.give_kubelet_a_certificate("n", -1);
    lab.write("kubelet.kubeconfig", lab.read("kubelet.kubeconfig").replace(NOWHERE, &api_server.url));
    lone_follower(&lab, &released.url, &[]).finish().ends(0, "authorized");
    assert_uses(&lab, "bootstrap.kubeconfig", &api_server.url, &lab.read("ca.pem"));
}

#[test]
fn a_named_ca_file_is_updated_but_not_the_nodes_own_nor_a_masters() {
    let (lab, other) = (Lab::new(), Lab::new());
    let (api_server, ca) = (Mock::start_tls(&lab, |_| MockReply::new(200, "{}")), lab.read("ca.pem"));
    let both = ca.clone() + &other.read("ca.pem");
    let server = saying(&lab, &api_server.url, &both);
    lay_out_as_joined(&lab, "n");
    let kubeconfig = lab.read("kubelet.kubeconfig").replace("user: u}", "user: u, namespace: kept}");
    lab.write("cluster-ca.pem", &ca);

    lab.write("controller-manager.conf", "");
    lone_follower(&lab, &server.url, &[]).finish().ends(0, "skipped");
    assert_uses(&lab, "kubelet.kubeconfig", NOWHERE, &ca);
    shell(&lab, "rm controller-manager.conf");

    for (named, afterwards) in [("ca.pem", &ca), ("cluster-ca.pem", &both)] {
        lab.write("kubelet.kubeconfig", kubeconfig.replace("ca.pem", named));
        lone_follower(&lab, &server.url, &[]).finish().ends(0, "skipped");
        assert_uses(&lab, "kubelet.kubeconfig", &api_server.url, &both);
        assert_eq!(&lab.read(named), afterwards);
        assert_has(&lab.read("kubelet.kubeconfig"), "kept");
    }
    assert_has(&lab.read("kubelet.kubeconfig"), "cluster-ca.pem");
}
