//! The cluster's address and CAs, as kubeadm publishes them.

use anyhow::{Result, bail};

use super::Api;
use crate::base::json::Fields;
use crate::base::text::{documents, from_base64};
use crate::base::time::Deadline;
use crate::net::BaseUrl;
use crate::pki::{Certificate, pem};

const PATH: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";

pub struct Published {
    pub url: BaseUrl,
    pub authorities: Vec<Certificate>,
}

/// `None` if the cluster has no `kube-public/cluster-info`.
pub fn read(api: &Api, deadline: Deadline) -> Result<Option<Published>> {
    let Some(reply) = api.get(PATH, deadline)? else { return Ok(None) };
    let kubeconfig = documents(reply.value()?.required("data.kubeconfig")?)?.pop().unwrap_or_default();
    let [entry] = kubeconfig.items("clusters") else { bail!("its kubeconfig must have exactly one cluster") };
    let authorities = pem::certificates(&from_base64(entry.required("cluster.certificate-authority-data")?)?)?;
    Ok(Some(Published { url: BaseUrl::parse_https(entry.required("cluster.server")?)?, authorities }))
}
