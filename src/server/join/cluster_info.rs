//! The cluster's address and CA bundle, for nodes that follow the server.

use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::base::sync::{Current, lock};
use crate::base::text::{documents, from_base64, from_value};
use crate::base::time::Deadline;
use crate::kube::{Api, Rejected};
use crate::net::BaseUrl;
use crate::pki::{Certificate, pem};
use crate::protocol::{ClusterInfo, Refusal};

const PUBLISHED: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
const REMEDY: &str = "give the server or the node --kubeapi-url";

pub struct ClusterInfoSource {
    api: Current<Api>,
    /// `--kubeapi-url`
    own_url: Option<BaseUrl>,
    /// When the last read began, and what it gave.
    last_read: Mutex<Option<(Instant, Result<ClusterInfo, Refusal>)>>,
}

#[derive(Deserialize)]
struct ConfigMap {
    data: Data,
}

#[derive(Deserialize)]
struct Data {
    kubeconfig: String,
}

#[derive(Deserialize)]
struct Kubeconfig {
    clusters: [NamedCluster; 1],
}

#[derive(Deserialize)]
struct NamedCluster {
    cluster: Cluster,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Cluster {
    server: String,
    certificate_authority_data: String,
}

impl ClusterInfoSource {
    pub fn new(api: Current<Api>, own_url: Option<BaseUrl>) -> Self {
        Self { api, own_url, last_read: Mutex::default() }
    }

    /// The answer is never older than the question. Anybody may ask, so one read runs at a time, and all
    /// who were waiting for it share its result.
    pub fn get(&self, asked: Instant, deadline: Deadline) -> Result<ClusterInfo, Refusal> {
        let mut last_read = lock(&self.last_read);
        last_read.take_if(|(began, _)| *began < asked);
        last_read.get_or_insert_with(|| (Instant::now(), self.read(deadline).map_err(Refusal::from))).1.clone()
    }

    fn read(&self, deadline: Deadline) -> Result<ClusterInfo> {
        let api = self.api.get();
        if let Some(url) = &self.own_url {
            ensure!(!api.roots.is_empty(), "the server's kubeconfig has no certificate-authority to pass on");
            return describe(url, &api.roots);
        }
        let reply = api.get(PUBLISHED, deadline).map_err(|error| match error.is::<Rejected>() {
            true => anyhow::anyhow!("{error}; run `node-authorizer grant`, or {REMEDY}"),
            false => error,
        });
        let reply = reply.context("cannot read kube-public/cluster-info")?;
        let reply = reply.with_context(|| format!("the cluster has no kube-public/cluster-info; {REMEDY}"))?;
        let parsed = reply.json().and_then(|map: ConfigMap| parse(&map.data.kubeconfig));
        parsed.with_context(|| format!("kube-public/cluster-info is not usable, so {REMEDY}"))
    }
}

fn parse(kubeconfig: &str) -> Result<ClusterInfo> {
    let Kubeconfig { clusters: [NamedCluster { cluster }] } =
        from_value(documents(kubeconfig)?.pop().unwrap_or_default())?;
    let roots = pem::certificates(&from_base64(&cluster.certificate_authority_data)?)?;
    describe(&BaseUrl::parse_https(&cluster.server)?, &roots)
}

fn describe(url: &BaseUrl, roots: &[Certificate]) -> Result<ClusterInfo> {
    Ok(ClusterInfo { server: url.to_string(), certificate_authority: pem::encode_certificates(roots)? })
}
