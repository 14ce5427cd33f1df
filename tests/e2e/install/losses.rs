//! What docs/backup.md says to do after each loss.

use super::*;

#[test]
#[ignore = "needs tests/run"]
fn no_loss_of_the_folder_or_the_cluster_loses_a_ban_or_an_enrolment() {
    let site = need!(Site::new());
    a_restore_of_etcd_is_no_order(&site);
    printed_objects_empty_no_list_and_are_no_order(&site);
    the_certificate_follows_the_clusters_cas(&site);
    a_lost_folder_is_rebuilt_and_gets_a_new_ca(&site);
    another_cluster_is_refused_unless_it_replaces_this_one(site);
}

fn a_restore_of_etcd_is_no_order(site: &Site) {
    site.add_line("a", &enrolment(1));
    site.install("a", &[]).succeeds();
    site.cluster.control("snapshot");
    site.admin(&["ban", "edge-1"]).succeeds();
    site.install("a", &[]).succeeds();
    site.add_line("a", &enrolment(2));
    site.install("a", &[]).succeeds();
    let machines = site.machines("a");

    site.cluster.control("restore");
    assert!(!site.cluster_machines().contains("edge-2"));
    site.admin(&["ban", "--force", "since"]).succeeds();
    assert_has(&site.refuses("a", &[], "has not seen"), "only the cluster has: ban since");
    site.add_line("a", "ban since");
    site.install("a", &[]).succeeds();
    assert_eq!(site.cluster_machines(), machines + "ban since\n");
    assert!(site.is_shut_out("edge-1"));
}

fn printed_objects_empty_no_list_and_are_no_order(site: &Site) {
    let printed = site.install("a", &["--print"]).succeeds().stdout;
    site.add_line("a", &format!("ban later\n{}", enrolment(3)));
    site.install("a", &[]).succeeds();
    let machines = site.machines("a");
    let file = site.lab.write("printed.yaml", &printed);
    for flags in [&[][..], &[], &["--server-side", "--force-conflicts"]] {
        site.cluster.kubectl(&["apply", "-f", &file]).args(flags).finish().succeeds();
        assert!(site.is_shut_out("later") && !site.cluster_machines().contains("later"));
    }
    site.install("a", &[]).succeeds();
    assert_eq!((site.machines("a"), site.cluster_machines()), (machines.clone(), machines));
}

fn the_certificate_follows_the_clusters_cas(site: &Site) {
    let (old, new) = (site.cluster.file("ca.pem"), site.lab.file("ca.pem"));
    assert_eq!(site.named_cas(), [pin(&old)]);
    site.clone_folder("a", "clone");
    let bundle = node_authorizer::base::text::to_base64([&old, &new].map(|it| std::fs::read(it).unwrap()).concat());
    let info = json!({"clusters": [{"cluster": {"server": site.cluster.url, "certificate-authority-data": bundle}}]});
    let path = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
    site.cluster.must("PATCH", path, json!({"data": {"kubeconfig": info.to_string()}}));

    site.refuses("clone", &[], "needs the CA's key");
    site.install("a", &[]).succeeds();
    site.install("clone", &[]).succeeds();
    assert_eq!(site.named_cas(), [pin(&old), pin(&new)]);
    assert_eq!(site.lab.read("clone/pki/server.pem"), site.lab.read("a/pki/server.pem"));
}

fn a_lost_folder_is_rebuilt_and_gets_a_new_ca(site: &Site) {
    let secret = data(&site.cluster, "secrets/node-authorizer");
    assert_has(&site.install("new", &[]).succeeds().stdout, "has no client-key.pem");
    for file in ["machines", "settings.json", "node/client.env", "node/ca.pem", "pki/server-key.pem"] {
        assert_eq!(site.lab.read(&format!("new/{file}")), site.lab.read(&format!("a/{file}")), "{file}");
    }
    assert_eq!(data(&site.cluster, "secrets/node-authorizer"), secret);
    site.refuses("new", &["--machine=m"], "needs the CA's key");

    binary(&["certs", "--dir", &site.lab.file("next-ca")]).finish().succeeds();
    site.lab.write("new/pki/ca.pem", site.lab.read("new/pki/ca.pem") + &site.lab.read("next-ca/ca.pem"));
    site.lab.write("new/pki/ca-key.pem", site.lab.read("next-ca/ca-key.pem"));
    site.install("new", &["--machine=m"]).succeeds();
    let server = start_pod(&site.cluster, &site.lab);
    // An old image and a new one both get past the certificates, to the check of their proof.
    for image in ["a", "new"] {
        let lab = Lab::new();
        for file in ["ca.pem", "client.pem", "client-key.pem"] {
            lab.write(file, site.lab.read(&format!("{image}/node/{file}")));
        }
        assert_has(&lab.connect(&server, Some("client")).request("POST", "/challenge", b"{}").body, "bad-proof");
    }
    assert_has(&site.refuses("a", &[], "has not seen"), "only the cluster has: ca.pem with the CA");
}

fn another_cluster_is_refused_unless_it_replaces_this_one(site: Site) {
    let (old_url, machines) = (site.cluster.url.clone(), site.machines("a"));
    let site = Site { lab: site.lab, cluster: Site::bare().unwrap().cluster };
    for part in [&old_url, &site.cluster.url, "context"] {
        site.refuses("a", &["--force"], part);
    }
    site.install("a", &["--rebuilt"]).succeeds();
    assert_eq!((site.named_cas(), site.cluster_machines()), (vec![pin(&site.cluster.file("ca.pem"))], machines));
    assert!(site.is_shut_out("later"));
    site.install("a", &[]).succeeds();
}
