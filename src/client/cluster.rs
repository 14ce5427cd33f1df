//! A cluster's address and CA, and the two questions that the client asks its API server.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;

use crate::base::secret::Secret;
use crate::base::text::to_base64;
use crate::base::time::Deadline;
use crate::kube::Api;
use crate::kube::kubeconfig::Access;
use crate::net::{BaseUrl, Http, Route, Trust};
use crate::pki::{self, Certificate, pem};
use crate::protocol::{ClusterInfo, Token};

/// Kubelet waits while we ask, so an API server that is down must not cost much.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
pub struct Cluster {
    pub url: BaseUrl,
    /// Empty only for a kubeconfig that names no CA, and so trusts the public web.
    pub roots: Vec<Certificate>,
}

/// What an API server says to a client certificate.
pub enum Reception {
    Accepted,
    Rejected,
    NoAnswer(anyhow::Error),
}

impl Cluster {
    /// Checks what a server told us.
    pub fn from_info(info: &ClusterInfo) -> Result<Self> {
        let roots = pem::certificates(info.certificate_authority.as_bytes()).context("the cluster's CA")?;
        pki::root_store(&roots).context("the cluster's CA")?;
        Ok(Self { url: BaseUrl::parse_https(&info.server).context("the cluster's address")?, roots })
    }

    /// Whether this bundle holds each of these CAs.
    pub fn trusts_all(&self, authorities: &[Certificate]) -> bool {
        authorities.iter().all(|authority| self.roots.contains(authority))
    }

    /// The order of a bundle means nothing.
    pub fn has_exactly(&self, authorities: &[Certificate]) -> bool {
        self.trusts_all(authorities) && self.roots.iter().all(|root| authorities.contains(root))
    }

    /// Whether an API server answers at the address, with a certificate from the CA.
    pub fn check_answers(&self, deadline: Deadline) -> Result<()> {
        let trust = Trust { roots: Some(&self.roots), credential: None };
        let http = Http::new(self.url.clone(), trust, Route::Environment)?;
        let status = http.call("GET", "/version").once(deadline.within(PROBE_TIMEOUT))?.status;
        // A cluster may turn anonymous requests away, which is an answer too.
        ensure!(matches!(status, 200 | 401 | 403), "{} answers /version with status {status}", self.url);
        Ok(())
    }

    /// Connects as kubelet would if its kubeconfig, `access`, named this cluster.
    pub fn api(&self, access: Access) -> Result<Api> {
        let roots = Some(self.roots.clone()).filter(|roots| !roots.is_empty());
        Api::new(Access { server: self.url.clone(), roots, ..access })
    }

    /// Presents the certificate in `access`.
    pub fn try_certificate(&self, access: Result<Access>, deadline: Deadline) -> Reception {
        let api = access.and_then(|access| self.api(access));
        match api.and_then(|api| api.call("GET", "/api").once(deadline.within(PROBE_TIMEOUT))) {
            Ok(reply) if reply.status == 200 => Reception::Accepted,
            Ok(reply) if reply.status == 401 => Reception::Rejected,
            // Every user may read /api. A 403 means that something on the way dropped the certificate.
            Ok(reply) => Reception::NoAnswer(anyhow!("{} answers /api with status {}", self.url, reply.status)),
            Err(error) => Reception::NoAnswer(error),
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
            "users": [{"name": "bootstrap-context", "user": {"token": token.whole().expose()}}],
            "contexts": [{"name": "bootstrap-context", "context": {"cluster": "cluster", "user": "bootstrap-context"}}],
            "current-context": "bootstrap-context",
        });
        Ok(Secret::new(format!("{config:#}\n")))
    }
}

impl PartialEq for Cluster {
    fn eq(&self, other: &Self) -> bool {
        self.url == other.url && self.has_exactly(&other.roots)
    }
}

impl fmt::Display for Cluster {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let fingerprints: Vec<_> =
            self.roots.iter().map(|root| format!("{:.8}", pki::sha256_hex(root.der()))).collect();
        write!(formatter, "{} under the CA {}", self.url, fingerprints.join(" or "))
    }
}
