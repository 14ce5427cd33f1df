//! A new address, and whole rotations of the CA.

use node_authorizer::base::text::{from_base64, to_base64};
use node_authorizer::protocol::{CLUSTER_PATH, ClusterInfo};

use super::rig::*;
use crate::support::*;

const CLIENT_CAS: &str = "/etc/kubernetes/pki/client-cas.crt";
const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";

/// Edits `cluster-info`, as an administrator does, and waits until our server passes it on.
fn announce(cluster: &KubeadmCluster, door: &Door, url: &str, bundle: &str) {
    let entry = json!({"name": "", "cluster": {"server": url, "certificate-authority-data": to_base64(bundle)}});
    let kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "clusters": [entry]});
    cluster.must("PATCH", CLUSTER_INFO, json!({"data": {"kubeconfig": kubeconfig.to_string()}}));
    let expected = ClusterInfo { server: url.to_owned(), certificate_authority: bundle.to_owned() };
    let (our_ca, cluster_url) = (door.lab.file("ca.pem"), format!("{}{CLUSTER_PATH}", door.server.url));
    until("the server knows the new cluster-info", || {
        let answer =
            tool("curl", &["--silent", "--noproxy", "*", "--cacert", &our_ca, &cluster_url]).finish().succeeds();
        serde_json::from_str(&answer.stdout).is_ok_and(|info: ClusterInfo| info == expected)
    });
}

fn restart_control_plane(cluster: &KubeadmCluster) {
    cluster.script("restart", &[]).finish().succeeds();
    cluster.write_server_kubeconfig();
}

#[track_caller]
fn assert_points_at(machine: &Machine, url: &str, bundle: &str) {
    let cluster = &yaml(&machine.read(KUBECONFIG))["clusters"][0]["cluster"];
    assert_eq!(cluster["server"], url);
    assert_eq!(from_base64(cluster["certificate-authority-data"].as_str().unwrap()).unwrap(), bundle.as_bytes());
    assert_eq!(machine.read(CA), bundle);
}

/// Makes the next CA in the cluster's folder.
fn make_ca(cluster: &KubeadmCluster) -> String {
    cluster.on_master(
        "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=kubernetes -keyout ca.key -out ca.crt; cat ca.crt",
    )
}

/// From here on the next CA signs everything, and the API server takes client certificates from both.
fn switch_to_the_next_ca(cluster: &KubeadmCluster) {
    cluster.on_master(&format!(
        r#"cat ca.crt {CA} >{CLIENT_CAS}; cp ca.crt ca.key /etc/kubernetes/pki
        (cd /etc/kubernetes; rm *.conf pki/apiserver.* pki/apiserver-kubelet-client.*
         sed -i 's|- --client-ca-file=.*|- --client-ca-file={CLIENT_CAS}|' manifests/kube-apiserver.yaml)
        kubeadm init phase certs all --config kubeadm.yaml
        kubeadm init phase kubeconfig all --config kubeadm.yaml
        sed -i "s/$(cat master/address):6443/$(cat master/spare-address):6443/" /etc/kubernetes/*.conf"#
    ));
    restart_control_plane(cluster);
}

/// The API server notices the file by itself.
fn stop_taking_the_old_ca(cluster: &KubeadmCluster, holder: &Machine) {
    cluster.on_master(&format!("cp ca.crt {CLIENT_CAS}.new; mv {CLIENT_CAS}.new {CLIENT_CAS}"));
    let ask = format!("kubectl --kubeconfig={KUBECONFIG} get --raw /api 2>&1 || true");
    until("the old certificate is rejected", || holder.shell(&ask).contains("Unauthorized"));
}

#[test]
#[ignore = "needs tests/run"]
fn slow_nodes_follow_a_moved_api_server_and_a_rotation_of_the_ca_in_either_order() {
    let cluster = need!(KubeadmCluster::own());
    let mut door = cluster.door();
    let (machine, switched_off) = (door.enrol(&cluster), door.enrol(&cluster));
    door.restart_kubelet(&machine, "authorized as");
    door.restart_kubelet(&switched_off, "authorized as");

    let address = cluster.on_master(
        r#"old=$(cat master/address) new=$(cat master/spare-address)
        sed -i "s/$old:6443/$new:6443/; s/bind-address=$old/bind-address=$new/" \
          /etc/kubernetes/*.conf /etc/kubernetes/manifests/kube-apiserver.yaml kubeadm.yaml
        printf $new"#,
    );
    let url = format!("https://{address}:6443");
    restart_control_plane(&cluster);
    announce(&cluster, &door, &url, &machine.read(CA));
    door.restart_kubelet(&machine, "skipped");
    assert_points_at(&machine, &url, &machine.read(CA));

    for is_in_kubernetes_order in [false, true] {
        switched_off.stop_kubelet();
        let (certificate, old_ca, new_ca) = (machine.read(CERTIFICATE), machine.read(CA), make_ca(&cluster));
        let both = format!("{new_ca}{old_ca}");
        if is_in_kubernetes_order {
            let data = to_base64(&both);
            machine.shell(&format!(
                "echo {data} | base64 -d >{CA}; sed -i 's|\\(authority-data: \\).*|\\1{data}|' {KUBECONFIG}"
            ));
        } else {
            announce(&cluster, &door, &url, &both);
            assert_has(&door.run_client(&machine, &[]).ends(0, "skipped").stderr, "refusing the cluster CA");
            assert_points_at(&machine, &url, &old_ca);
            door.server = cluster.server(&door.lab, &both);
        }
        door.restart_kubelet(&machine, "skipped");
        switch_to_the_next_ca(&cluster);
        door.server = cluster.server(&door.lab, if is_in_kubernetes_order { &old_ca } else { &both });
        door.restart_kubelet(&machine, "skipped");
        assert_points_at(&machine, &url, &both);
        assert_eq!(machine.read(CERTIFICATE), certificate);

        // The old CA goes, and with it the worth of kubelet's certificate.
        stop_taking_the_old_ca(&cluster, &machine);
        door.server = cluster.server(&door.lab, &new_ca);
        announce(&cluster, &door, &url, &new_ca);
        for node in [&machine, &switched_off, &door.enrol(&cluster)] {
            door.restart_kubelet(node, "authorized as");
            assert_points_at(node, &url, &new_ca);
        }
    }
}
