//! What both kinds of CSR share: finding them, reading the request, and storing a decision.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::base::text::{excerpt, from_base64};
use crate::base::time::Deadline;
use crate::kube::objects::{CSRS, CsrSpec};
use crate::kube::watch::Watch;
use crate::kube::{Api, MERGE_PATCH, is_not_found};
use crate::net::encode;
use crate::pki::CertificateRequest;
use crate::protocol::NodeName;

pub const TIMEOUT: Duration = Duration::from_secs(15);
/// Kubernetes sets no limit on a CSR's name. One that is longer stays pending.
pub const MAX_NAME_BYTES: usize = 253;
/// In base64. A kubelet's takes 600 bytes.
const MAX_REQUEST_BYTES: usize = 16 << 10;

pub fn watch(signer: &str) -> Watch {
    Watch::new(
        format!("{CSRS}?fieldSelector={}", encode(&format!("spec.signerName={signer}"))),
        crate::kube::Part::Whole,
    )
}

/// The request, if it is well formed and has the subject of this node's kubelet.
pub fn request_for(csr: &CsrSpec, name: &NodeName, asker: &str) -> Result<CertificateRequest> {
    ensure!(csr.request.len() <= MAX_REQUEST_BYTES, "it is over {MAX_REQUEST_BYTES} bytes");
    let request = CertificateRequest::verify_pem(&from_base64(&csr.request).context("its request")?)?;
    ensure!(
        request.has_only_subject("system:nodes", &format!("system:node:{name}")),
        "{asker} is for the node {name}, but the request is for {}; start kubelet with --hostname-override={name}",
        excerpt(&request.subject())
    );
    Ok(request)
}

/// Kubelet adds `key encipherment` for an RSA key.
pub fn has_kubelets_usages(csr: &CsrSpec, purpose: &str) -> bool {
    let required = ["digital signature", purpose];
    required.iter().all(|usage| csr.usages.iter().any(|asked| asked == usage))
        && csr.usages.iter().all(|asked| required.contains(&asked.as_str()) || asked == "key encipherment")
}

/// `verdict` is `Approved` or `Denied`. Returns false if the CSR is gone or has changed since `version`, for
/// example because another replica has decided it. If it still needs a decision, the watch brings it back.
pub fn store(api: &Api, csr: &str, version: &str, verdict: &str, message: &str, deadline: Deadline) -> Result<bool> {
    let patch = json!({
        "metadata": {"resourceVersion": version},
        "status": {"conditions": [{"type": verdict, "status": "True", "reason": "NodeAuthorizer", "message": message}]},
    });
    let reply = api.send("PATCH", &format!("{CSRS}/{}/approval", encode(csr)), MERGE_PATCH, &patch, deadline)?;
    if reply.status == 409 || is_not_found(&reply, csr) { Ok(false) } else { reply.success().map(|_| true) }
}
