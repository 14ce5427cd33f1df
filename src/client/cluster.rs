//! A cluster's address and CA, and the two questions that the client asks its API server.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use crate::base::secret::Secret;
use crate::base::text::to_base64;
use crate::base::time::Deadline;
use crate::kube::Api;
use crate::kube::kubeconfig::Access;
use crate::net::{BaseUrl, Http, Reply, Route, Trust};
use crate::pki::{self, CaPin, Certificate, pem};
use crate::protocol::{ClusterInfo, Token};

/// Kubelet waits while we ask, so an API server that is down must not cost much.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// A proxy or one API server of several may reject a good certificate for a moment, so we ask this many more times.
const REJECTIONS_TO_CONFIRM: usize = 2;
const PAUSE_AFTER_A_REJECTION: Duration = Duration::from_secs(1);
/// The user and the context in our bootstrap kubeconfig, by which we tell it from kubeadm's.
pub const BOOTSTRAP_CONTEXT: &str = "bootstrap-context";

#[derive(Clone, Debug)]
pub struct Cluster {
    pub url: BaseUrl,
    /// Empty only for a kubeconfig that names no CA, and so trusts the public web.
    pub roots: Vec<Certificate>,
}

/// What an API server says to a client certificate.
pub enum ApiAnswer {
    Accepted,
    Rejected,
    Missing(anyhow::Error),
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

    /// Whether an API server answers at the address, with a certificate from the CA. It may tell its minor version.
    pub fn check_answers(&self, deadline: Deadline) -> Result<Option<u32>> {
        let trust = Trust { roots: Some(&self.roots), credential: None };
        let http = Http::new(self.url.clone(), trust, Route::Environment)?;
        let reply = http.call("GET", "/version").once(deadline.within(PROBE_TIMEOUT))?;
        // A cluster may turn anonymous requests away, which is an answer too.
        ensure!(matches!(reply.status, 200 | 401 | 403), "{} answers /version with status {}", self.url, reply.status);
        Ok(minor_version(&reply))
    }

    /// Connects as kubelet would if its kubeconfig, `access`, named this cluster.
    pub fn api(&self, access: Access) -> Result<Api> {
        let roots = Some(self.roots.clone()).filter(|roots| !roots.is_empty());
        Api::new(Access { server: self.url.clone(), roots, ..access })
    }

    /// Presents the certificate in `access`. Only a rejection that repeats counts.
    pub fn try_certificate(&self, access: Result<Access>, deadline: Deadline) -> ApiAnswer {
        let status = access.and_then(|access| self.api(access)).and_then(|api| {
            let ask = || api.call("GET", "/api").once(deadline.within(PROBE_TIMEOUT)).map(|reply| reply.status);
            let mut status = ask()?;
            for _ in 0..REJECTIONS_TO_CONFIRM {
                if status == 401 {
                    deadline.pause(PAUSE_AFTER_A_REJECTION);
                    status = ask()?;
                }
            }
            Ok(status)
        });
        match status {
            Ok(200) => ApiAnswer::Accepted,
            Ok(401) => ApiAnswer::Rejected,
            // Every user may read /api. A 403 means that something on the way dropped the certificate.
            Ok(status) => ApiAnswer::Missing(anyhow!("{} answers /api with status {status}", self.url)),
            Err(error) => ApiAnswer::Missing(error),
        }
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
    let published = now.iter().filter(|root| held.contains(root) || !before.contains(root));
    published.chain(held.iter().filter(|root| !before.contains(root) && !now.contains(root))).cloned().collect()
}

pub fn have_one_in_common(bundle: &[Certificate], other: &[Certificate]) -> bool {
    bundle.iter().any(|root| other.contains(root))
}

/// From the answer to `/version`. Some distributions write `34+`.
pub fn minor_version(reply: &Reply) -> Option<u32> {
    reply.json::<Value>().ok()?["minor"].as_str()?.trim_end_matches('+').parse().ok()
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
