//! A cloud vouches for the addresses in its machines' serving certificates.

use super::rig::{Cloud, PUBLIC_ADDRESS};
use crate::node::rig::Kubelet;
use crate::server::serving_csrs::{FEATURE, is_verified};
use crate::support::*;

#[test]
#[ignore = "needs tests/run"]
fn a_real_kubelet_gets_what_its_cloud_reports_and_nothing_more() {
    need!(Kubelet::available());
    let cluster = need!(Cluster::with_serving_certificates());
    tool("ip", &["address", "replace", PUBLIC_ADDRESS, "dev", "lo"]).finish().succeeds();
    for cloud in need!(Cloud::all()) {
        let (lab, name) = (Lab::new(), &cloud.node_name);
        let server =
            Server::ready(&mut cloud.server_command(&cluster, &lab, &[FEATURE, "--node-network=192.0.2.0/24"]));
        cloud.join(&cluster, &lab, &server);
        let as_told = Kubelet::flags_as_told(&lab);
        let flags =
            format!("{as_told} --rotate-server-certificates --address={PUBLIC_ADDRESS} --node-ip={PUBLIC_ADDRESS}");
        let _kubelet = Kubelet::start_with(&lab, name, &flags);
        until(&format!("the port is verified on {}", cloud.source), || {
            is_verified(&cluster, PUBLIC_ADDRESS, PUBLIC_ADDRESS)
        });
        // EC2 can be asked by name. On the other clouds, the join has told kubelet the provider id.
        if cloud.source != "aws" {
            assert_eq!(cluster.node(name).unwrap()["spec"]["providerID"], cloud.provider_id);
        }

        let stays_pending = |node: &str, address: &str, why: &str| {
            let csr = cluster.submit_csr_as(&cluster.as_node(node), &CsrShape::serving(node, &[address]));
            assert_has(&server.logs(&format!("id={csr} ")), why);
            assert_eq!(cluster.csr(&csr)["status"], json!({}));
        };
        stays_pending(name, "192.0.2.5", "its cloud does not report it");
        // A Node that points at another's machine does not get that machine's addresses.
        let impostor = unique("impostor");
        cluster.add_node(&impostor, "True", json!({"providerID": cloud.provider_id}));
        stays_pending(&impostor, PUBLIC_ADDRESS, "nothing shows that");
    }
}
