//! A real kubelet, in each state in which the client can find it.

use std::sync::atomic::{AtomicU8, Ordering};

use crate::support::*;

/// Confined, and stopped when dropped. It keeps its files in the lab's folder.
struct Kubelet<'a>(&'a Lab);

impl<'a> Kubelet<'a> {
    fn available() -> Result<&'static Cluster, String> {
        isolated_root().and(program("containerd")).and(program("runc")).and_then(|_| Cluster::shared())
    }

    fn start(lab: &'a Lab, name: &str) -> Self {
        static NEXT_ADDRESS: AtomicU8 = AtomicU8::new(10);
        let mut command = tool(project("tests/lab/kubelet"), &["up", &lab.file(""), name]);
        command.env("NODE_IP", format!("192.0.2.{}", NEXT_ADDRESS.fetch_add(1, Ordering::SeqCst))).finish().succeeds();
        Self(lab)
    }

    fn logs(&self, part: &str) {
        until(&format!("kubelet logs {part:?}"), || {
            self.0.has("kubelet.log") && self.0.read("kubelet.log").contains(part)
        });
    }
}

impl Drop for Kubelet<'_> {
    fn drop(&mut self) {
        tool(project("tests/lab/kubelet"), &["down", &self.0.file("")]).finish();
    }
}

fn await_ready(cluster: &Cluster, name: &str) {
    until("the Node is Ready", || {
        let conditions =
            cluster.get(&format!("/api/v1/nodes/{name}")).unwrap_or_default()["status"]["conditions"].take();
        conditions.as_array().into_iter().flatten().any(|it| it["type"] == "Ready" && it["status"] == "True")
    });
}

/// What the node lifecycle controller does about a minute after a kubelet dies.
fn mark_gone(cluster: &Cluster, name: &str) {
    let status = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    cluster.must("PATCH", &format!("/api/v1/nodes/{name}/status"), status);
}

fn joined(cluster: &Cluster, lab: &Lab, server: &Server, name: &str) {
    lab.machine(cluster, &server.url, name).finish().ends(0, "authorized");
    let _kubelet = Kubelet::start(lab, name);
    await_ready(cluster, name);
    until("the token is deleted", || cluster.token_secret(&lab.token()).is_none());
}

#[test]
#[ignore = "needs tests/run"]
fn a_healthy_reboot_needs_no_server_no_socket_and_no_bootstrap_file() {
    let (cluster, lab, name) = (need!(Kubelet::available()), Lab::new(), unique("reboot"));
    need!(program("strace"));
    joined(cluster, &lab, &lab.server(cluster, "x509", &[]), &name);
    mark_gone(cluster, &name);
    std::fs::remove_file(lab.file("bootstrap.kubeconfig")).unwrap();

    let mut client = lab.machine(cluster, "https://127.0.0.1:9", &name);
    client.args(["--kubelet-env", &lab.file("kubelet.env")]);
    client.under(&["strace", "-f", "-e", "trace=socket,connect", "-o", &lab.file("trace")]).finish().ends(0, "skipped");
    assert!(!lab.read("trace").contains("socket(") && !lab.has("bootstrap.kubeconfig"));
    assert_has(&lab.read("kubelet.env"), &format!("NODE_AUTHORIZER_NODE_NAME={name}\n"));
    let _kubelet = Kubelet::start(&lab, &name);
    await_ready(cluster, &name);
}

#[test]
#[ignore = "needs tests/run"]
fn an_expired_or_destroyed_certificate_heals_past_a_dead_token() {
    let (cluster, lab, name) = (need!(Kubelet::available()), Lab::new(), unique("heal"));
    let server = lab.server(cluster, "x509", &[]);
    joined(cluster, &lab, &server, &name);
    lab.give_kubelet_a_certificate(&name, -1);
    let current = lab.file("pki/kubelet-client-current.pem");
    let real_kubeconfig = lab.read("kubelet.kubeconfig").replace("kubelet-current.pem", &current);
    lab.write("kubelet.kubeconfig", real_kubeconfig);

    for damaged in [Some(lab.read("kubelet-current.pem")), None] {
        damaged
            .map_or_else(|| std::fs::remove_dir_all(lab.file("pki")), |expired| std::fs::write(&current, expired))
            .unwrap();
        let dead_token = lab.token();
        let mut client = lab.machine(cluster, &server.url, &name).start();
        client.logs("name-in-use");
        mark_gone(cluster, &name);
        client.wait().ends(0, "authorized");
        assert_ne!(lab.token(), dead_token);

        let _kubelet = Kubelet::start(&lab, &name);
        await_ready(cluster, &name);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_kubelet_under_another_name_is_denied_and_logs_why() {
    let (cluster, lab, name, other) = (need!(Kubelet::available()), Lab::new(), unique("own"), unique("other"));
    let server = lab.server(cluster, "x509", &[]);
    lab.machine(cluster, &server.url, &name).finish().succeeds();
    Kubelet::start(&lab, &other).logs(&format!("--hostname-override={name}"));
    assert!(cluster.get(&format!("/api/v1/nodes/{other}")).is_none());

    // It has written a kubeconfig that points at no certificate, which must not count as joined.
    assert!(lab.has("kubelet.kubeconfig"));
    joined(cluster, &lab, &server, &name);
}

#[test]
#[ignore = "needs tests/run"]
fn a_valid_certificate_for_another_name_is_reported_and_kept() {
    let (cluster, lab, name) = (need!(Kubelet::available()), Lab::new(), unique("baked"));
    let server = lab.server(cluster, "x509", &[]);
    joined(cluster, &lab, &server, &name);
    let before = lab.read("pki/kubelet-client-current.pem");
    let clone = lab.machine(cluster, &server.url, &unique("clone")).finish().ends(2, &format!("system:node:{name}"));
    assert_has(&clone.stderr, &format!("remove {}", lab.file("kubelet.kubeconfig")));
    assert_eq!(lab.read("pki/kubelet-client-current.pem"), before);

    let dry_run = lab.machine(cluster, &server.url, &name).arg("--dry-run").finish().succeeds();
    assert_has(&dry_run.stdout, "as expected of a node that has joined");
}

#[test]
#[ignore = "needs tests/run"]
fn a_pending_csr_outlives_its_token_and_the_certificate_can_be_renewed() {
    need!(Kubelet::available());
    let (cluster, lab) = (need!(Cluster::own()), Lab::new());
    lab.machine(&cluster, &lab.server(&cluster, "x509", &[]).url, "patient").finish().succeeds();
    let _kubelet = Kubelet::start(&lab, "patient");
    until("kubelet has asked", || !cluster.csrs().is_empty());
    let secret = format!("/api/v1/namespaces/kube-system/secrets/bootstrap-token-{}", &lab.token()[..6]);
    let _server = lab.server(&cluster, "x509", &[]);
    cluster.admin("DELETE", &secret, Value::Null);
    await_ready(&cluster, "patient");

    let renewal = json!({"apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest",
        "metadata": {"name": "renewal"}, "spec": CsrShape::kubelet("patient").spec()});
    let file = lab.write("renewal.json", renewal.to_string());
    cluster.kubectl(&["--kubeconfig", &lab.file("kubelet.kubeconfig"), "create", "-f", &file]).finish().succeeds();
    cluster.decision("renewal").is_issued_to("patient");
}
