//! What check-ins with nothing to do cost a node, and a fleet's cost to the server.

use crate::measure::{Cost, cpu_ms};
use crate::storm::await_quiet;
use crate::support::*;

const FLEET: usize = 5000;
/// The timer's average.
const SECONDS_BETWEEN_CHECK_INS: f64 = 900.0;

pub fn run() {
    let (cluster, lab) = (Cluster::own().unwrap(), Lab::new());
    let server = lab.server(&cluster, "alwaysallow", &["--kubeapi-url", &cluster.url]);
    lay_out_joined_node(&cluster, &lab);
    let check_in = || {
        let flags = ["--check-in", "--node-name=node", "--runtime-dir", &lab.file("run")];
        let mut client = lab.lone_client(&server.url, "alwaysallow", &flags);
        client.env_remove("KUBEAPI_URL");
        client
    };
    check_in().finish().succeeds();
    Cost::of(101, check_in).print("a check-in with nothing to do", None);

    await_quiet(&server);
    let cpu_before = cpu_ms(&server);
    in_parallel(FLEET, 16, |_| assert_eq!(check_in().finish().succeeds().stderr, ""));
    let cpu = cpu_ms(&server) - cpu_before;
    println!(
        "{FLEET} check-ins at one server: {:.2} ms CPU each, which is {:.1} millicores at the timer's pace; peak {:.1} MiB",
        cpu / FLEET as f64,
        cpu / SECONDS_BETWEEN_CHECK_INS,
        server.peak_mib()
    );
}

/// The Node `node`, and kubelet's files with a certificate from the cluster's CA.
fn lay_out_joined_node(cluster: &Cluster, lab: &Lab) {
    cluster.add_node("node", "True", json!({}));
    lab.give_kubelet_a_certificate("node", 1);
    let (ca, ca_key) = (cluster.file("ca.pem"), cluster.file("ca-key.pem"));
    let certificate = lab.openssl(&format!("x509 -req -in request -CA {ca} -CAkey {ca_key} -extfile extensions"));
    lab.write("kubelet-current.pem", certificate + &lab.read("kubelet-key.pem"));
    let kubeconfig = lab.read("kubelet.kubeconfig").replace("https://127.0.0.1:9", &cluster.url);
    lab.write("kubelet.kubeconfig", kubeconfig.replace("ca.pem", &ca));
}
