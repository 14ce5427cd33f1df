//! An `x509` machine for tests that need many joins: its key, its disk, the real client, and as much of kubelet as
//! asks for a certificate and writes with it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use node_authorizer::base::text::{documents, from_base64, to_base64};
use node_authorizer::kube::Api;
use node_authorizer::pki::pem;

use super::cluster::CSRS;
use super::{CsrShape, Lab, OneTry, PATIENCE, Run, Value, Writes, happens_within, json, tool, unique};

/// On the disk. Kubelet's kubeconfig names it by this relative path, so that a copy of the disk stands alone.
const CREDENTIAL: &str = "pki/kubelet-client-current.pem";

pub struct SimulatedNode {
    pub name: String,
    pub identity: String,
    /// Has its key, which stays with the hardware, and the folder `disk`.
    folder: PathBuf,
}

impl SimulatedNode {
    pub fn new(lab: &Lab, name: &str) -> Self {
        lab.certs(&["--machine", name]);
        let machine =
            Self { name: name.into(), identity: lab.identity_of(name), folder: lab.file(&unique(name)).into() };
        fs::rename(lab.file("machines"), &machine.folder).unwrap();
        fs::create_dir(machine.on_disk("")).unwrap();
        machine
    }

    pub fn on_disk(&self, path: &str) -> PathBuf {
        self.folder.join("disk").join(path)
    }

    pub fn lose_disk(&self) {
        fs::remove_dir_all(self.on_disk("")).unwrap();
        fs::create_dir(self.on_disk("")).unwrap();
    }

    pub fn take_copy_of_disk(&self, original: &Self) {
        self.lose_disk();
        tool("cp", &["-a"]).arg(original.on_disk(".")).arg(self.on_disk("")).finish().succeeds();
    }

    /// It learns the cluster from the servers at `urls`.
    pub fn client(&self, lab: &Lab, urls: &str) -> Command {
        let mut client = lab.lone_client(urls, "x509", &[]);
        client.env_remove("KUBEAPI_URL").envs([
            ("TLS_CERT", self.folder.join(format!("{}.pem", self.name))),
            ("TLS_PRIVATE_KEY", self.folder.join(format!("{}-key.pem", self.name))),
            ("KUBECONFIG_BOOTSTRAP", self.on_disk("bootstrap.kubeconfig")),
            ("KUBELET_KUBECONFIG", self.on_disk("kubelet.kubeconfig")),
            ("KUBELET_CERT_DIR", self.on_disk("pki")),
            ("KUBELET_ENV", self.on_disk("kubelet.env")),
        ]);
        client
    }

    /// The node name in the certificate that kubelet would start with.
    pub fn certified_name(&self) -> Option<String> {
        let certificates = pem::read_certificates(&self.on_disk(CREDENTIAL)).ok()?;
        Some(certificates[0].common_name().unwrap().trim_start_matches("system:node:").to_owned())
    }

    /// The names of its CSRs begin with this, so that the checks can tell who asked.
    pub fn csr_prefix(&self) -> String {
        format!("{}-", self.folder.file_name().unwrap().display())
    }

    /// Uses the token on the disk. Returns the certificate and its key, if one is issued in time.
    pub fn ask_for_certificate(&self, name: &str, patience: Duration) -> Option<String> {
        let api = OneTry(Api::connect(Some(&self.on_disk("bootstrap.kubeconfig"))).ok()?);
        let (key, subject) = (self.folder.join("next-key.pem"), format!("/O=system:nodes/CN=system:node:{name}"));
        let mut openssl = tool("openssl", &["req", "-new", "-nodes", "-subj", &subject, "-newkey"]);
        let request = openssl.args(Lab::P256.split(' ')).arg("-keyout").arg(&key).finish().succeeds().stdout;
        let mut spec = CsrShape::kubelet(name).spec();
        spec["request"] = to_base64(request).into();
        let csr_name = self.csr_prefix() + &unique("csr");
        let csr = json!({"metadata": {"name": csr_name}, "spec": spec});

        // A new token takes a moment to reach the authenticator.
        happens_within(patience, || api.answer("POST", CSRS, csr.clone()).is_none_or(|(status, _)| status != 401));
        let mut status = Value::Null;
        happens_within(patience, || {
            let Some(mut csr) = api.get(&format!("{CSRS}/{csr_name}")) else { return true };
            status = csr["status"].take();
            status["certificate"].is_string() || status["conditions"][0]["type"] == "Denied"
        });
        let certificate = String::from_utf8(from_base64(status["certificate"].as_str()?).unwrap()).unwrap();
        Some(certificate + &fs::read_to_string(key).unwrap())
    }

    pub fn store(&self, credential: &str) {
        fs::create_dir_all(self.on_disk("pki")).unwrap();
        fs::write(self.on_disk("pki/kubelet-client-1.pem"), credential).unwrap();
        std::os::unix::fs::symlink("kubelet-client-1.pem", self.on_disk(CREDENTIAL)).unwrap();
        let bootstrap = fs::read_to_string(self.on_disk("bootstrap.kubeconfig")).unwrap();
        let mut kubeconfig = documents(&bootstrap).unwrap().remove(0);
        kubeconfig["users"][0]["user"] = json!({"client-certificate": CREDENTIAL, "client-key": CREDENTIAL});
        fs::write(self.on_disk("kubelet.kubeconfig"), kubeconfig.to_string()).unwrap();
    }

    pub fn as_kubelet(&self) -> Option<OneTry> {
        Api::connect(Some(&self.on_disk("kubelet.kubeconfig"))).ok().map(OneTry)
    }

    pub fn node_path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    /// Runs the client, and does all that kubelet then would.
    #[track_caller]
    pub fn join(&self, client: &mut Command) {
        client.finish().succeeds();
        self.store(&self.ask_for_certificate(&self.name, PATIENCE).expect("no certificate was issued"));
        assert_eq!(self.register(), Some(Writes::Accepted));
    }

    /// Registers its Node, and reports it Ready. `None` if it has no certificate, or gets no clear answer.
    pub fn register(&self) -> Option<Writes> {
        let api = self.as_kubelet()?;
        let writes = Writes::shown_by(api.answer("POST", "/api/v1/nodes", json!({"metadata": {"name": self.name}})));
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
        api.call("PATCH", &format!("{}/status", self.node_path()), ready);
        writes
    }
}
