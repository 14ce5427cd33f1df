//! What a cluster already has, from an earlier `install` or from a set-up by hand.

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::json;

use super::settings::Settings;
use crate::admin::calls;
use crate::admin::workload::{DaemonSet, MACHINES_CONFIG_MAP, MACHINES_KEY, NAME, read_data};
use crate::base::text::{documents, from_base64, from_value};
use crate::kube::Api;
use crate::kube::grant::SERVICE_ACCOUNT_USER;
use crate::kube::objects::SERVING_SIGNER;
use crate::kube::records::BINDINGS;
use crate::pki::{Certificate, pem};

/// The default is a cluster that has nothing.
#[derive(Default)]
pub struct Found {
    /// Those of the running DaemonSet, without the server's names.
    pub settings: Option<Settings>,
    pub machines: Option<String>,
    pub authorities: Vec<Certificate>,
    pub server_certificates: Vec<Certificate>,
    /// The users that `grant --user` has named. Their servers run outside the DaemonSet.
    pub users: Vec<String>,
    pub grants_serving_certificates: bool,
    pub has_cluster_info: bool,
    /// Only a cluster that kubeadm made has one.
    pub kubelet_config: Option<KubeletConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeletConfig {
    pub rotate_certificates: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Binding {
    subjects: Vec<Subject>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Subject {
    kind: String,
    name: String,
}

impl Found {
    pub fn read(api: &Api) -> Result<Self> {
        let secret = read_data(api, "secrets", NAME)?.unwrap_or_default();
        let certificates = |file: &str| match secret.get(file) {
            Some(text) => from_base64(text.expose())
                .and_then(|text| pem::certificates(&text))
                .with_context(|| format!("{file} in the Secret kube-system/{NAME}")),
            None => Ok(Vec::new()),
        };
        let binding: Option<Binding> = calls::get(api, &format!("{BINDINGS}/{NAME}"))?;
        let subjects = binding.unwrap_or_default().subjects.into_iter();
        let approve_serving = json!({
            "verb": "approve", "group": "certificates.k8s.io", "resource": "signers",
            "name": SERVING_SIGNER,
        });
        Ok(Self {
            settings: running_settings(api)?,
            machines: config_map_value(api, MACHINES_CONFIG_MAP, MACHINES_KEY)?,
            authorities: certificates("ca.pem")?,
            server_certificates: certificates("server.pem")?,
            users: subjects.filter(|subject| subject.kind == "User").map(|subject| subject.name).collect(),
            grants_serving_certificates: calls::user_may(api, SERVICE_ACCOUNT_USER, &[], approve_serving)?,
            has_cluster_info: api
                .get("/api/v1/namespaces/kube-public/configmaps/cluster-info", calls::deadline())?
                .is_some(),
            kubelet_config: kubelet_config(api).context("the ConfigMap kube-system/kubelet-config")?,
        })
    }
}

fn running_settings(api: &Api) -> Result<Option<Settings>> {
    let daemon_set = DaemonSet::read(api)?;
    let Some(container) = daemon_set.as_ref().and_then(DaemonSet::server) else { return Ok(None) };
    if let Some(addition) = container.addition_by_hand() {
        bail!(
            "the DaemonSet has {addition:?}, which install would drop; move it to the container's env, and try again"
        );
    }
    let mut settings = Settings { image: container.image.clone(), ..Settings::default() };
    for config_map in container.settings_config_maps() {
        for (name, value) in read_data(api, "configmaps", config_map)?.unwrap_or_default() {
            settings.set(&name, value.expose());
        }
    }
    Ok(Some(settings))
}

fn kubelet_config(api: &Api) -> Result<Option<KubeletConfig>> {
    let Some(text) = config_map_value(api, "kubelet-config", "kubelet")? else { return Ok(None) };
    documents(&text)?.pop().map(from_value).transpose()
}

fn config_map_value(api: &Api, name: &str, key: &str) -> Result<Option<String>> {
    Ok(read_data(api, "configmaps", name)?.and_then(|data| Some(data.get(key)?.expose().to_owned())))
}
