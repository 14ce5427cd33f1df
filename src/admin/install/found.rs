//! What a cluster already has, from an earlier `install` or from a set-up by hand.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::compare;
use super::record::{Record, Setup};
use super::settings::Settings;
use crate::admin::calls;
use crate::admin::workload::{DaemonSet, NAME, NAMESPACE_PATH, read_data};
use crate::base::secret::Secret;
use crate::base::text::{documents, from_base64, from_json};
use crate::kube::records::BINDINGS;
use crate::kube::{Api, cluster_info};
use crate::pki::{Certificate, pem};

/// The default is a cluster that has nothing.
#[derive(Default)]
pub struct Found {
    pub uid: String,
    pub record: Record,
    /// What runs, or what a run that has not finished is putting in its place.
    pub setup: Option<Setup>,
    /// Its values are in base64.
    pub secret: BTreeMap<String, Secret>,
    pub authorities: Vec<Certificate>,
    pub server_certificates: Vec<Certificate>,
    /// The users that `grant --user` has named. Their servers run outside the DaemonSet.
    pub users: Vec<String>,
    /// Only a cluster that kubeadm made has one.
    pub kubelet_config: Option<Value>,
    /// Something else has applied the DaemonSet, such as version 0.2, which replaces the machines file unseen.
    pub is_applied_by_other: bool,
}

impl Found {
    pub fn read(api: &Api) -> Result<Self> {
        // The record is read first, so that a run which changes any of the rest meanwhile also changes that.
        let record = Record::read(api)?;
        let secret = read_data(api, "secrets", NAME)?.unwrap_or_default();
        let certificates = |file: &str| match secret.get(file) {
            Some(text) => from_base64(text.expose())
                .and_then(|text| pem::certificates(&text))
                .with_context(|| format!("{file} in the Secret kube-system/{NAME}")),
            None => Ok(Vec::new()),
        };
        let binding: Value = calls::get(api, &format!("{BINDINGS}/{NAME}"))?.unwrap_or_default();
        let users = binding["subjects"].as_array().into_iter().flatten().filter(|subject| subject["kind"] == "User");
        let namespace: Value = calls::get(api, NAMESPACE_PATH)?.unwrap_or_default();
        let (authorities, server_certificates) = (certificates("ca.pem")?, certificates("server.pem")?);

        let daemon_set = DaemonSet::read(api)?.unwrap_or_default();
        let decided = record.metadata.setup().map(|setup| from_json::<Setup>(setup.as_bytes())).transpose();
        let mut setup = decided.context("the set-up that is recorded in the cluster")?;
        let running = running_settings(api, &daemon_set)?;
        // Once a run has finished, what runs is the truth, for it may have been edited by hand.
        if setup.is_none() || record.metadata.setup() == daemon_set.metadata.setup() {
            let san = setup.map(|setup| setup.settings.san).unwrap_or_default();
            let public_keys = compare::public_keys(&authorities, &server_certificates);
            setup = running.map(|running| Setup { settings: Settings { san, ..running }, public_keys });
        }
        Ok(Self {
            uid: namespace["metadata"]["uid"].as_str().context("there is no namespace kube-system")?.to_owned(),
            users: users.filter_map(|user| user["name"].as_str()).map(str::to_owned).collect(),
            is_applied_by_other: daemon_set.server().is_some() && daemon_set.metadata.setup().is_none(),
            kubelet_config: kubelet_config(api).context("the ConfigMap kube-system/kubelet-config")?,
            record,
            setup,
            secret,
            authorities,
            server_certificates,
        })
    }
}

/// The cluster's CAs, as a server in a pod will publish them. `None` if it has no way to.
pub fn published_cas(api: &Api, has_own_url: bool) -> Result<Option<Vec<Certificate>>> {
    if !has_own_url {
        let published = cluster_info::read(api, calls::deadline()).context("kube-public/cluster-info")?;
        return Ok(published.map(|published| published.authorities));
    }
    let of_pods = config_map_value(api, "kube-root-ca.crt", "ca.crt")?;
    Ok(Some(of_pods.map_or_else(|| Ok(api.roots.clone()), |text| pem::certificates(text.as_bytes()))?))
}

fn running_settings(api: &Api, daemon_set: &DaemonSet) -> Result<Option<Settings>> {
    let Some(container) = daemon_set.server() else { return Ok(None) };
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

fn kubelet_config(api: &Api) -> Result<Option<Value>> {
    let Some(text) = config_map_value(api, "kubelet-config", "kubelet")? else { return Ok(None) };
    Ok(documents(&text)?.pop())
}

fn config_map_value(api: &Api, name: &str, key: &str) -> Result<Option<String>> {
    Ok(read_data(api, "configmaps", name)?.and_then(|data| Some(data.get(key)?.expose().to_owned())))
}
