//! A program with the original's command line.

use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;

use crate::support::*;

pub fn path() -> Option<PathBuf> {
    std::env::var_os("BENCH_PEER").map(PathBuf::from)
}

/// It runs as in a pod, which is the original's only way, on a cluster with no grant of ours.
pub fn server(cluster: &Cluster, lab: &Lab) -> Server {
    cluster.kubectl(&["-n", "kube-system", "create", "serviceaccount", "node-authorizer"]).finish().succeeds();
    let binding = ["create", "clusterrolebinding", "peer", "--clusterrole=cluster-admin"];
    cluster.kubectl(&binding).arg("--serviceaccount=kube-system:node-authorizer").finish().succeeds();
    cluster.write_server_kubeconfig();
    lab.write("token", cluster.service_account_token());

    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let flags = ["--feature=verify-registration", &format!("--listen={address}")];
    let mut command = lab.server_command(cluster, "alwaysallow", &flags).with_program(path().unwrap());
    let server = Server::at(address.port(), cluster.in_pod(lab, &mut command).start());
    until("the peer listens", || TcpStream::connect(address).is_ok());
    server
}
