//! What both kinds of CSR share: finding them, reading the request, and storing a decision.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::base::random;
use crate::base::text::{excerpt, from_base64};
use crate::base::time::Deadline;
use crate::kube::objects::{CSRS, Csr, CsrSpec};
use crate::kube::watch::Watch;
use crate::kube::{Api, Part, accepted, is_not_found};
use crate::net::encode;
use crate::pki::CertificateRequest;
use crate::protocol::{NodeName, Refusal};

/// Kubernetes sets no limit on a CSR's name. One that is longer stays pending.
pub const MAX_NAME_BYTES: usize = 253;
/// In base64. A kubelet's takes 600 bytes.
const MAX_REQUEST_BYTES: usize = 16 << 10;

/// It ends each decision's message, so that a replica can tell its own decision from another's.
static SIGNATURE: LazyLock<String> = LazyLock::new(|| format!(" (replica {:08x})", random::number() as u32));

pub enum Verdict<'a> {
    Approved(&'a str),
    Denied(&'a Refusal),
}

pub fn watch(signer: &str) -> Watch {
    Watch::new(format!("{CSRS}?fieldSelector={}", encode(&format!("spec.signerName={signer}"))), Part::Whole)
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

/// Returns false if the CSR is gone or has changed since `version`, for example because another replica has decided
/// it. If it still needs a decision, the watch brings it back.
pub fn store(api: &Api, csr: &str, version: &str, verdict: &Verdict, deadline: Deadline) -> Result<bool> {
    let (kind, message) = match verdict {
        Verdict::Approved(why) => ("Approved", format!("{why}{}", *SIGNATURE)),
        Verdict::Denied(refusal) => ("Denied", format!("{refusal}{}", *SIGNATURE)),
    };
    let patch = json!({
        "metadata": {"resourceVersion": version},
        "status": {"conditions": [{"type": kind, "status": "True", "reason": "NodeAuthorizer", "message": message}]},
    });
    let reply = api.patch(&format!("{CSRS}/{}/approval", encode(csr)), &patch, deadline)?;
    if reply.status != 409 {
        return if is_not_found(&reply, csr) { Ok(false) } else { accepted(reply).map(|_| true) };
    }
    // The conflict may be with our own first try, whose answer was lost.
    let mut is_ours = false;
    // A CSR's name may hold the characters that a selector gives a meaning to.
    let name = csr.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
    api.list(&format!("{CSRS}?fieldSelector=metadata.name%3D{}", encode(&name)), Part::Whole, &mut |stored: Csr| {
        is_ours = stored.status.conditions.iter().any(|it| it.kind == kind && it.message.ends_with(&*SIGNATURE));
    })?;
    Ok(is_ours)
}
