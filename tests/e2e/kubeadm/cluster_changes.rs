//! A new CA and a new address need only a restart of kubelet.

use node_authorizer::base::text::{from_base64, to_base64};
use node_authorizer::protocol::{CLUSTER_PATH, ClusterInfo};

use super::rig::*;
use crate::support::*;

const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";

/// Edits `cluster-info`, as an administrator does, and waits until our server passes it on.
fn announce(cluster: &KubeadmCluster, door: &Door, url: &str, bundle: &str) {
    let entry = json!({"name": "", "cluster": {"server": url, "certificate-authority-data": to_base64(bundle)}});
    let kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "clusters": [entry]});
    cluster.must("PATCH", CLUSTER_INFO, json!({"data": {"kubeconfig": kubeconfig.to_string()}}));
    let expected = ClusterInfo { server: url.to_owned(), certificate_authority: bundle.to_owned() };
    until("the server knows the new cluster-info", || {
        serde_json::from_str(&door.lab.get(&door.server, CLUSTER_PATH).body)
            .is_ok_and(|info: ClusterInfo| info == expected)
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

#[test]
#[ignore = "needs tests/run"]
fn the_node_follows_a_moved_api_server_and_a_rotated_ca() {
    let cluster = need!(KubeadmCluster::own());
    let door = cluster.door();
    let machine = door.enrol(&cluster);
    door.restart_kubelet(&machine, "authorized as");
    let (certificate, old_ca) = (machine.read(CERTIFICATE), machine.read(CA));

    let address = cluster.on_master(
        r#"old=$(cat master/address) new=$(cat master/spare-address)
        sed -i "s/$old:6443/$new:6443/; s/bind-address=$old/bind-address=$new/" \
          /etc/kubernetes/*.conf /etc/kubernetes/manifests/kube-apiserver.yaml kubeadm.yaml
        printf $new"#,
    );
    let url = format!("https://{address}:6443");
    restart_control_plane(&cluster);
    announce(&cluster, &door, &url, &old_ca);
    door.restart_kubelet(&machine, "skipped");
    assert_points_at(&machine, &url, &old_ca);

    // First the nodes learn to trust both CAs.
    let new_ca = cluster.on_master(
        "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=kubernetes -keyout ca.key -out ca.crt; cat ca.crt",
    );
    let both = format!("{new_ca}{old_ca}");
    announce(&cluster, &door, &url, &both);
    door.restart_kubelet(&machine, "skipped");
    assert_points_at(&machine, &url, &both);
    assert_eq!(machine.read(CERTIFICATE), certificate);

    // Then the old one goes, and with it the worth of kubelet's certificate.
    cluster.on_master(&format!(
        r#"cp ca.crt ca.key /etc/kubernetes/pki
        (cd /etc/kubernetes; rm *.conf pki/apiserver.* pki/apiserver-kubelet-client.*)
        kubeadm init phase certs all --config kubeadm.yaml
        kubeadm init phase kubeconfig all --config kubeadm.yaml
        sed -i "s/$(cat master/address):6443/{address}:6443/" /etc/kubernetes/*.conf"#
    ));
    restart_control_plane(&cluster);
    announce(&cluster, &door, &url, &new_ca);
    door.restart_kubelet(&machine, "authorized as");
    assert_points_at(&machine, &url, &new_ca);
    assert_ne!(machine.read(CERTIFICATE), certificate);
}
