//! The cluster's address and CAs, as kubeadm publishes them.

use anyhow::Result;
use serde::Deserialize;

use super::Api;
use crate::base::text::{documents, from_base64, from_value};
use crate::base::time::Deadline;
use crate::net::BaseUrl;
use crate::pki::{Certificate, pem};

const PATH: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";

pub struct Published {
    pub url: BaseUrl,
    pub authorities: Vec<Certificate>,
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

/// `None` if the cluster has no `kube-public/cluster-info`.
pub fn read(api: &Api, deadline: Deadline) -> Result<Option<Published>> {
    let Some(reply) = api.get(PATH, deadline)? else { return Ok(None) };
    let kubeconfig = documents(&reply.json::<ConfigMap>()?.data.kubeconfig)?.pop().unwrap_or_default();
    let Kubeconfig { clusters: [NamedCluster { cluster }] } = from_value(kubeconfig)?;
    let authorities = pem::certificates(&from_base64(&cluster.certificate_authority_data)?)?;
    Ok(Some(Published { url: BaseUrl::parse_https(&cluster.server)?, authorities }))
}
