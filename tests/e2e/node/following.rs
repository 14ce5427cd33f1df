//! A node that gets the cluster's address and CA from the server.

use std::process::Command;

use node_authorizer::kube::kubeconfig::Access;
use node_authorizer::pki::pem;

use super::client::{TOKEN, grant};
use super::rig::*;
use crate::support::*;

fn follower(lab: &Lab, cluster: &Cluster, url: &str, name: &str) -> Command {
    let mut client = node(lab, cluster, url, name);
    client.env_remove("KUBEAPI_URL").env_remove("KUBEAPI_CA");
    client
}

/// A server that says this of the cluster, and grants the name `n`.
fn saying(lab: &Lab, url: &str, bundle: &str) -> Mock {
    let info = json!({"Server": url, "CertificateAuthority": bundle});
    Mock::start_tls(
        lab,
        move |request| if request.path == "/cluster" { MockReply::json(200, &info) } else { grant("n", TOKEN) },
    )
}

fn ca_of(cluster: &Cluster) -> String {
    std::fs::read_to_string(cluster.file("ca.pem")).unwrap()
}

#[track_caller]
fn assert_uses(lab: &Lab, kubeconfig: &str, url: &str, bundle: &str) {
    let access = Access::read(lab.file(kubeconfig).as_ref()).unwrap();
    assert_eq!(access.server.to_string(), url);
    assert_eq!(pem::encode_certificates(&access.roots.unwrap()).unwrap(), bundle);
}

#[test]
#[ignore = "needs tests/run"]
fn kubelet_follows_a_moved_address_but_not_one_that_does_not_work() {
    let (cluster, lab, name) = (need!(Kubelet::available()), Lab::new(), unique("moved"));
    let [old, new, dead] = [Flow::Open, Flow::Open, Flow::Swallowed].map(|flow| Relay::to(&cluster.url, flow));
    let naming = |url: &str| lab.server(cluster, "x509", &["--kubeapi-url", url]);
    let run = |url: &str, more: &[&str]| follower(&lab, cluster, url, &name).args(more).finish();
    let at_first = naming(&old.url);
    run(&at_first.url, &[]).ends(0, "authorized");
    boots_as(&lab, cluster, &name);
    let (certificate, kubeconfig) = (lab.read(CURRENT), lab.read("kubelet.kubeconfig"));

    let (astray, moved) = (naming(&dead.url), naming(&new.url));
    for server in [&*astray.url, NOWHERE, &dead.url] {
        assert_has(&run(server, &["--timeout=1h"]).ends(0, "skipped").stderr, "WARN");
    }
    // A node that sets the address itself does not even ask.
    let relay = Relay::to(&moved.url, Flow::Open);
    node(&lab, cluster, &relay.url, &name).finish().ends(0, "skipped");
    assert_has(&run(&moved.url, &["--dry-run"]).succeeds().stdout, "would update");
    assert_eq!((lab.read("kubelet.kubeconfig"), relay.connections()), (kubeconfig, 0));

    old.set(Flow::Swallowed);
    assert_has(&run(&moved.url, &[]).ends(0, "skipped").stderr, "updated");
    boots_as(&lab, cluster, &name);
    assert_eq!(lab.read(CURRENT), certificate);

    // Nor does a new token come with the address that does not work.
    shell(&lab, &format!(": >{CURRENT}"));
    run(&astray.url, &[]).ends(0, "authorized");
    assert_uses(&lab, "bootstrap.kubeconfig", &new.url, &ca_of(cluster));
    boots_as(&lab, cluster, &name);
}

#[test]
#[ignore = "needs tests/run"]
fn kubelet_follows_a_rebuilt_cluster_unless_pinned_and_then_a_rotation_of_its_ca() {
    let (earlier, cluster) = (need!(Kubelet::available()), need!(Cluster::own()));
    let (lab, next_ca, name) = (Lab::new(), Lab::new(), unique("follower"));
    let run = |server: &Server, more: &[&str]| follower(&lab, &cluster, &server.url, &name).args(more).finish();
    let pinned = ["--kubeapi-ca", &earlier.file("ca.pem")];
    let earlier_server = lab.server(earlier, "x509", &["--kubeapi-url", &earlier.url]);
    run(&earlier_server, &pinned).ends(0, "authorized");
    boots_as(&lab, earlier, &name);
    // What an image made for kubeadm has, and kubelet checks its own clients against.
    lab.write("pki/ca.crt", ca_of(earlier));

    // The node uses another name for the API server than the control plane does, so only it meets the next CA.
    let url = cluster.url.replace("127.0.0.1", "localhost");
    let publishing = |bundle: &str| {
        let data = node_authorizer::base::text::to_base64(bundle);
        let kubeconfig =
            json!({"clusters": [{"name": "", "cluster": {"server": url, "certificate-authority-data": data}}]});
        cluster.apply(
            &json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"kubeconfig": kubeconfig.to_string()},
            "metadata": {"namespace": "kube-public", "name": "cluster-info"}})
            .to_string(),
        );
        lab.server(&cluster, "x509", &[])
    };
    let server = publishing(&ca_of(&cluster));
    run(&server, &pinned).ends(0, "skipped");
    assert_uses(&lab, "kubelet.kubeconfig", &earlier.url, &ca_of(earlier));
    assert_has(&run(&server, &[]).ends(0, "authorized").stderr, "rejects kubelet's certificate");
    assert_eq!((kubelets_files(&lab).len(), lab.read("pki/ca.crt")), (0, ca_of(&cluster)));
    boots_as(&lab, &cluster, &name);
    let certificate = lab.read(CURRENT);

    let both = ca_of(&cluster) + &next_ca.read("ca.pem");
    run(&publishing(&both), &[]).ends(0, "skipped");
    assert_uses(&lab, "kubelet.kubeconfig", &url, &both);
    assert_eq!(lab.read("pki/ca.crt"), both);
    let serve =
        format!("--tls-sni-cert-key={},{}:localhost", next_ca.file("server.pem"), next_ca.file("server-key.pem"));
    shell(&lab, &format!("echo {serve} >>{}", cluster.file("kube-apiserver.flags")));
    cluster.control("stop-api");
    cluster.control("start-api");
    boots_as(&lab, &cluster, &name);

    // The cluster still takes the certificate, but the serving certificate's CA is no longer in the bundle.
    shell(
        &lab,
        "cp pki/kubelet-client-current.pem pki/kubelet-server-1.pem; ln -s kubelet-server-1.pem pki/kubelet-server-current.pem",
    );
    assert_has(&run(&publishing(&next_ca.read("ca.pem")), &[]).ends(0, "skipped").stderr, "moved aside kubelet-server");
    assert_uses(&lab, "kubelet.kubeconfig", &url, &next_ca.read("ca.pem"));
    boots_as(&lab, &cluster, &name);
    assert_eq!(lab.read(CURRENT), certificate);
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
