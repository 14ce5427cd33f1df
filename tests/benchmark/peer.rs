//! The Go original, or any program with its command line.

use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;

use crate::support::*;

pub fn path() -> Option<PathBuf> {
    std::env::var_os("BENCH_PEER").map(PathBuf::from)
}

/// A cluster with no grant of ours, in which the peer may do anything.
pub fn cluster() -> Cluster {
    let cluster = Cluster::bare().unwrap();
    cluster.kubectl(&["-n", "kube-system", "create", "serviceaccount", "node-authorizer"]).finish().succeeds();
    let binding = ["create", "clusterrolebinding", "peer", "--clusterrole=cluster-admin"];
    cluster.kubectl(&binding).arg("--serviceaccount=kube-system:node-authorizer").finish().succeeds();
    cluster.write_server_kubeconfig();
    cluster
}

/// It runs as in a pod, because the original reads no kubeconfig. `api_url` is the cluster's, or a relay's.
pub fn server(cluster: &Cluster, lab: &Lab, api_url: &str) -> Server {
    lab.write("token", cluster.service_account_token());

    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let flags = ["--feature=verify-registration", &format!("--listen={address}")];
    let mut command = lab.server_command(cluster, "alwaysallow", &flags).with_program(path().unwrap());
    let mut in_pod = cluster.in_pod(lab, &mut command);
    in_pod.env("KUBERNETES_SERVICE_PORT", api_url.rsplit(':').next().unwrap());
    let server = Server::at(address.port(), in_pod.start());
    until("the peer listens", || TcpStream::connect(address).is_ok());
    server
}
