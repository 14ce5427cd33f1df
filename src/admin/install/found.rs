//! What a cluster already has, from an earlier `install` or from a set-up by hand.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::settings::Settings;
use super::state::{self, State};
use crate::admin::calls::{self, items, text};
use crate::admin::cluster_file::ClusterFile;
use crate::admin::workload::{DaemonSet, NAME, NAMESPACE_PATH, read_data};
use crate::base::text::{from_base64, from_json};
use crate::kube::records::BINDINGS;
use crate::kube::{Api, cluster_info};
use crate::pki::{Certificate, pem};

/// The default is a cluster that has nothing.
#[derive(Default)]
pub struct Found {
    pub uid: String,
    pub file: ClusterFile,
    /// What runs, or what a run that has not finished is putting in its place.
    pub state: State,
    /// The Secret's files, in base64.
    pub secret: Value,
    /// The users that `grant --user` has named. Their servers run outside the DaemonSet.
    pub users: Vec<String>,
}

impl Found {
    pub fn read(api: &Api) -> Result<Self> {
        // The file is read first, so that a run which changes any of the rest meanwhile also changes that.
        let mut file = ClusterFile::read(api)?.unwrap_or_default();
        let (secret, daemon_set) = (read_data(api, "secrets", NAME)?, DaemonSet::read(api)?);
        // Something else has applied the DaemonSet, such as version 0.2, which replaces the machines file unseen.
        if daemon_set.server().is_some() && daemon_set.setup().is_none() {
            file.history = Default::default();
        }
        let decided = from_json(file.setup.as_deref().unwrap_or("{}").as_bytes());
        let mut state: State = decided.context("the set-up that is recorded in the cluster")?;
        state.machines = file.text.clone();
        let running = running_settings(api, &daemon_set)?;
        // Once a run has finished, what runs is the truth, for it may have been edited by hand.
        if file.setup.is_none() || file.setup.as_deref() == daemon_set.setup() {
            state.settings = Settings { san: state.settings.san, ..running };
            state.public_keys = state::public_keys(&|name| certificates(&secret, name))?;
        }
        let binding = calls::get(api, &format!("{BINDINGS}/{NAME}"))?;
        let users = items(&binding["subjects"]).iter().filter(|subject| subject["kind"] == "User");
        let namespace = calls::get(api, NAMESPACE_PATH)?;
        Ok(Self {
            uid: namespace["metadata"]["uid"].as_str().context("there is no namespace kube-system")?.to_owned(),
            users: users.map(|user| text(&user["name"]).to_owned()).collect(),
            file,
            state,
            secret,
        })
    }
}

/// Those in one file of the Secret, if it has that file.
pub fn certificates(secret: &Value, name: &str) -> Result<Vec<Certificate>> {
    let Some(content) = secret[name].as_str() else { return Ok(Vec::new()) };
    let certificates = from_base64(content).and_then(|content| pem::certificates(&content));
    certificates.with_context(|| format!("{name} in the Secret kube-system/{NAME}"))
}

/// The cluster's CAs, as a server in a pod will publish them. `None` if it has no way to.
pub fn published_cas(api: &Api, has_own_url: bool) -> Result<Option<Vec<Certificate>>> {
    if !has_own_url {
        let published = cluster_info::read(api, calls::deadline());
        let published = published.context(calls::FailedCall("kube-public/cluster-info".to_owned()))?;
        return Ok(published.map(|published| published.authorities));
    }
    match read_data(api, "configmaps", "kube-root-ca.crt")?["ca.crt"].as_str() {
        Some(of_pods) => pem::certificates(of_pods.as_bytes()).map(Some),
        None => Ok(Some(api.roots.clone())),
    }
}

fn running_settings(api: &Api, daemon_set: &DaemonSet) -> Result<Settings> {
    let Some(server) = daemon_set.server() else { return Ok(Settings::default()) };
    if let Some(addition) = daemon_set.addition_by_hand() {
        bail!(
            "the DaemonSet has {addition:?}, which install would drop; move it to the container's env, and try again"
        );
    }
    let mut settings = Settings { image: text(&server["image"]).to_owned(), ..Settings::default() };
    for config_map in daemon_set.settings_config_maps() {
        for (name, value) in read_data(api, "configmaps", config_map)?.as_object().into_iter().flatten() {
            settings.set(name, text(value));
        }
    }
    Ok(settings)
}
