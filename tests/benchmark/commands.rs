//! What one run of each command costs.

use std::time::Instant;

use crate::measure::{Cost, KEY_KINDS, lab_with};
use crate::peer;
use crate::support::*;

const RUNS: usize = 101;

pub fn client() {
    let cluster = Cluster::own().unwrap();
    for (label, key_kind) in KEY_KINDS {
        let lab = lab_with(key_kind);
        let server = lab.server(&cluster, "alwaysallow", &[]);
        let client = || lab.client(&cluster, &server.url, "alwaysallow", &[]);
        let fresh = || {
            let _ = std::fs::remove_file(lab.file("bootstrap.kubeconfig"));
            client()
        };
        let [ca, certificate, key] = ["ca.pem", "client.pem", "client-key.pem"].map(|name| lab.file(name));
        let url = format!("{}/authorize/curl", server.url);
        let flags =
            ["-sf", "--noproxy", "*", "--cacert", &ca, "--cert", &certificate, "--key", &key, "-X", "POST", &url];
        let curl = Some(("curl", Cost::of(RUNS, || tool("curl", &flags)).print(&format!("join, {label}, curl"), None)));
        Cost::of(RUNS, fresh).print(&format!("join, {label}, ours"), curl);
        if let Some(peer) = peer::path() {
            Cost::of(RUNS, || fresh().with_program(&peer)).print(&format!("join, {label}, peer"), curl);
        }
    }

    // The peer skips the join as soon as the bootstrap file exists. Our client checks kubelet's certificate and key.
    let lab = Lab::new();
    lab.give_kubelet_a_certificate("node", 1);
    lab.write("bootstrap.kubeconfig", "{}");
    let reboot = || lab.lone_client("https://127.0.0.1:9", "alwaysallow", &[]);
    let theirs =
        peer::path().map(|peer| Cost::of(RUNS, || reboot().with_program(&peer)).print("healthy reboot, peer", None));
    let ours = || {
        let mut command = reboot();
        command.args(["--kubelet-env", &lab.file("kubelet.env")]);
        command
    };
    Cost::of(RUNS, ours).print("healthy reboot, ours", theirs.map(|cost| ("the peer", cost)));
}

pub fn others() {
    let (cluster, lab) = (Cluster::own().unwrap(), Lab::new());
    let grant = lab.write("grant.yaml", binary(&["grant", "--print"]).finish().succeeds().stdout);
    let kubectl = Cost::of(11, || cluster.kubectl(&["apply", "--server-side", "--force-conflicts", "-f", &grant]))
        .print("kubectl apply of the grant", None);
    Cost::of(11, || binary(&["grant", "--kubeconfig", &cluster.file("admin.kubeconfig")]))
        .print("grant", Some(("kubectl", kubectl)));

    let install = || {
        let flags = ["--san=a.test", "--image=a:1", "--authorizer=x509", "--cluster-name=a", "--timeout=0s"];
        let mut command = binary(&["install", "--dir", &lab.file("setup"), "--set=KUBEAPI_URL=https://a.test"]);
        command.args(flags).env("KUBECONFIG", cluster.file("admin.kubeconfig"));
        command
    };
    Cost::of(5, install).print("install, with nothing new", None);

    let (key, certificate) = (lab.file("unused-key.pem"), lab.file("unused.pem"));
    let one = format!("req -x509 -nodes -newkey {} -subj /CN=a -keyout {key} -out {certificate}", Lab::P256);
    let openssl =
        Cost::of(11, || tool("openssl", &one.split(' ').collect::<Vec<_>>())).print("openssl, one certificate", None);
    let certs = |more: &str| binary(&["certs", "--dir", &lab.file(&unique("certs")), more]);
    Cost::of(11, || certs("--san=a")).print("certs, three certificates", Some(("openssl", openssl)));
    let machines: Vec<_> = (0..5000).map(|number| format!("node-{number}")).collect();
    Cost::of(1, || certs(&format!("--machine={}", machines.join(",")))).print("certs, 5,000 machines", None);

    Cost::of(RUNS, || binary(&["identity", "--authorizer=x509", "--tls-cert", &lab.file("client.pem")]))
        .print("identity", None);
    Cost::of(RUNS, || binary(&["describe", "man"])).print("describe", None);
    let server = lab.server(&cluster, "alwaysallow", &[]);
    Cost::of(21, || lab.client(&cluster, &server.url, "alwaysallow", &["--dry-run"])).print("client --dry-run", None);

    for entries in [1, 100_000] {
        let line = |number: u32| format!("tpm:{number:064x} node-{number} {}\n", std::net::Ipv4Addr::from(number));
        let machines = lab.write("machines", (0..entries).map(line).collect::<String>());
        Cost::of(5, || binary(&["machines", "--check", &machines]))
            .print(&format!("machines --check, {entries}"), None);
        let started = Instant::now();
        let server = lab.server(&cluster, "alwaysallow", &["--machines", &machines]);
        println!("server, {entries} enrolled: ready in {:.0?}, peak {:.1} MiB", started.elapsed(), server.peak_mib());
        Cost::of(RUNS, || lab.client(&cluster, &server.url, "alwaysallow", &[])).print("  a join", None);
    }
}
