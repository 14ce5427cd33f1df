//! A cluster's address and CAs.

use std::fmt;

use anyhow::{Context, Result};
use serde_json::json;

use crate::base::secret::Secret;
use crate::base::text::to_base64;
use crate::net::BaseUrl;
use crate::pki::{self, CaPin, Certificate, pem};
use crate::protocol::{ClusterInfo, Token};

/// The user and the context in our bootstrap kubeconfig, by which we tell it from kubeadm's.
pub const BOOTSTRAP_CONTEXT: &str = "bootstrap-context";

#[derive(Clone, Debug)]
pub struct Cluster {
    pub url: BaseUrl,
    /// Empty only for a kubeconfig that names no CA, and so trusts the public web.
    pub roots: Vec<Certificate>,
}

impl Cluster {
    /// Checks what a server told us.
    pub fn from_info(info: &ClusterInfo) -> Result<Self> {
        let roots = pem::certificates(info.certificate_authority.as_bytes()).context("the cluster's CA")?;
        pki::root_store(&roots).context("the cluster's CA")?;
        Ok(Self { url: BaseUrl::parse_https(&info.server).context("the cluster's address")?, roots })
    }

    pub fn to_info(&self) -> Result<ClusterInfo> {
        Ok(ClusterInfo { server: self.url.to_string(), certificate_authority: pem::encode_certificates(&self.roots)? })
    }

    pub fn pins(&self) -> Vec<CaPin> {
        self.roots.iter().map(Certificate::pin).collect()
    }

    /// The order of a bundle means nothing.
    pub fn has_exactly(&self, others: &[Certificate]) -> bool {
        others.iter().all(|other| self.roots.contains(other)) && self.roots.iter().all(|root| others.contains(root))
    }

    /// The bundle as a kubeconfig's `certificate-authority-data`.
    pub fn inline_roots(&self) -> Result<String> {
        pem::encode_certificates(&self.roots).map(to_base64)
    }

    /// The file from which kubelet asks for its first certificate.
    pub fn bootstrap_kubeconfig(&self, token: &Token) -> Result<Secret> {
        let config = json!({
            "kind": "Config",
            "apiVersion": "v1",
            "preferences": {},
            "clusters": [{"name": "cluster", "cluster": {
                "server": self.url.to_string(),
                "certificate-authority-data": self.inline_roots()?,
            }}],
            "users": [{"name": BOOTSTRAP_CONTEXT, "user": {"token": token.whole().expose()}}],
            "contexts": [{"name": BOOTSTRAP_CONTEXT, "context": {"cluster": "cluster", "user": BOOTSTRAP_CONTEXT}}],
            "current-context": BOOTSTRAP_CONTEXT,
        });
        Ok(Secret::new(format!("{config:#}\n")))
    }
}

/// The bundle `held`, with the CAs that were added between `before` and `now`, and without those that were withdrawn.
pub fn apply_changes(held: &[Certificate], before: &[Certificate], now: &[Certificate]) -> Vec<Certificate> {
    let mut bundle = Vec::new();
    for root in now {
        let was_removed_on_the_node = before.contains(root) && !held.contains(root);
        if !was_removed_on_the_node {
            bundle.push(root.clone());
        }
    }
    let added_on_the_node = held.iter().filter(|root| !before.contains(root) && !now.contains(root));
    bundle.extend(added_on_the_node.cloned());
    bundle
}

pub fn have_one_in_common(bundle: &[Certificate], other: &[Certificate]) -> bool {
    bundle.iter().any(|root| other.contains(root))
}

impl PartialEq for Cluster {
    fn eq(&self, other: &Self) -> bool {
        self.url == other.url && self.has_exactly(&other.roots)
    }
}

impl fmt::Display for Cluster {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let fingerprints: Vec<_> = self.pins().iter().map(|pin| format!("{:.15}", pin.to_string())).collect();
        write!(formatter, "{} under the CA {}", self.url, fingerprints.join(" or "))
    }
}
