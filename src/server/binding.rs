//! How a token is tied to one node name, and whether a CSR keeps to it. Nothing here does I/O.

use anyhow::{Context, Result, bail, ensure};

use crate::base::text::{excerpt, from_base64};
use crate::kube::objects::CsrSpec;
use crate::pki::CertificateRequest;
use crate::protocol::{NodeName, Reason, Refusal};

pub const GROUP: &str = "system:bootstrappers:node-authorizer";
pub const SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";

const NAME_GROUP_PREFIX: &str = "system:bootstrappers:node-authorizer:node:";
/// What Kubernetes' limit on a bootstrap group leaves after our prefix.
const MAX_NAME_LENGTH: usize = 235;

/// In base64. A kubelet's takes 600 bytes.
const MAX_REQUEST_BYTES: usize = 16 << 10;

/// A token's `auth-extra-groups`. A group cannot hold a dot, and a name cannot hold a colon.
pub fn groups_for(name: &NodeName) -> Result<String, Refusal> {
    check_can_bind(name).map_err(|error| Reason::BadName.because(error))?;
    Ok(format!("{GROUP},{NAME_GROUP_PREFIX}{}", name.as_str().replace('.', ":")))
}

pub fn check_can_bind(name: &NodeName) -> Result<()> {
    let fits = name.as_str().len() <= MAX_NAME_LENGTH;
    ensure!(fits, "a token cannot be bound to a name of over {MAX_NAME_LENGTH} characters");
    Ok(())
}

pub fn is_ours(csr: &CsrSpec) -> bool {
    csr.groups.iter().any(|group| group == GROUP)
}

/// The name that the CSR's token was issued for.
pub fn bound_name(csr: &CsrSpec) -> Result<NodeName> {
    let mut names = csr.groups.iter().filter_map(|group| group.strip_prefix(NAME_GROUP_PREFIX));
    match (names.next(), names.next()) {
        (Some(name), None) => name.replace(':', ".").parse(),
        _ => bail!("its token is not bound to exactly one node name"),
    }
}

/// The bound name, if the CSR is exactly a kubelet's client request for it.
pub fn check_request(csr: &CsrSpec) -> Result<NodeName> {
    ensure!(
        is_ours(csr) && csr.username.starts_with("system:bootstrap:"),
        "it was not made with a bootstrap token of ours"
    );
    ensure!(csr.signer_name == SIGNER, "its signer is not {SIGNER}");
    let name = bound_name(csr)?;
    ensure!(csr.request.len() <= MAX_REQUEST_BYTES, "it is over {MAX_REQUEST_BYTES} bytes");
    let request = CertificateRequest::verify_pem(&from_base64(&csr.request).context("its request")?)?;
    ensure!(
        request.has_only_subject("system:nodes", &format!("system:node:{name}")),
        "the token is for the node {name}, but the request is for {}; start kubelet with --hostname-override={name}",
        excerpt(&request.subject())
    );
    ensure!(!request.has_attributes(), "it asks for alternative names or other extensions");

    let required = ["digital signature", "client auth"];
    ensure!(
        required.iter().all(|usage| csr.usages.iter().any(|asked| asked == usage))
            && csr.usages.iter().all(|asked| required.contains(&asked.as_str()) || asked == "key encipherment"),
        "its usages are not those of a kubelet's client certificate"
    );
    Ok(name)
}
