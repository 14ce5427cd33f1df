//! Deciding what to install, from the command, the folder and the cluster. Nothing is written here.

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::folder::{ClientCertificate, Folder, NodeImage};
use super::found::{self, Found};
use super::settings::{self, Changes, Settings};
use super::state::{self, Facts, Seen, State};
use crate::admin::connection::Connection;
use crate::admin::workload::{self, NAME};
use crate::admin::{Say, machines};
use crate::identity::{Naming, ProofKind};
use crate::inventory;
use crate::kube::grant::{Grant, Options};
use crate::kube::manifest::Object;
use crate::pki::{CaPin, Certificate, HostName};
use crate::server::Config;

const EMPTY_MACHINES_FILE: &str = include_str!("../../../packaging/kubernetes/machines");
const MAX_CONFIG_MAP_BYTES: usize = 1 << 20;

pub struct Plan {
    pub found: Found,
    pub seen: Option<Seen>,
    /// What the folder and the cluster are both to have.
    pub state: State,
    pub config: Config,
    pub server_names: Vec<HostName>,
    /// What the server's certificate must name. With none, it stays as it is.
    pub cluster_cas: Vec<CaPin>,
    /// Whether the folder's machines file is to be replaced.
    pub replaces_own_machines: bool,
    pub bans_to_lift: Facts,
}

impl Plan {
    /// `connection` is `None` if no cluster is to be asked.
    pub fn make(changes: &Changes, folder: &Folder, connection: Option<&Connection>, say: Say) -> Result<Self> {
        let found = connection.map(|it| Found::read(&it.api)).transpose()?.unwrap_or_default();
        let seen = folder.read_seen()?;
        if let Some(connection) = connection.filter(|_| !changes.rebuilt) {
            check_same_cluster(folder, seen.as_ref(), &found, connection)?;
        }
        check_same_authority(folder, &found)?;
        let own = own_state(folder, seen.as_ref(), &found, say)?;
        let (mut state, undone) = reconcile(&own, changes, seen.as_ref(), &found, say);
        if state.settings.san.is_empty() {
            let chain = folder.certificates_or(&found.secret, "server.pem")?;
            state.settings.san =
                chain.iter().take(1).flat_map(Certificate::host_names).map(|it| it.to_string()).collect();
        }
        let path = folder.machines();
        ensure!(
            state.machines.len() <= MAX_CONFIG_MAP_BYTES,
            "{} is over the 1 MiB that a ConfigMap holds",
            path.display()
        );
        machines::check(&state.machines, &path, say)?;
        undone.iter().for_each(|line| say(line));
        ensure!(
            undone.is_empty() || changes.force,
            "this would undo what the folder has not seen, as listed; bring the folder up to date, with git or by \
             hand, or let --force replace the cluster's version, as after a restore of etcd"
        );
        let mut cluster_cas = Vec::new();
        if let Some(connection) = connection {
            let published = adapt_to_cluster(&mut state.settings, connection, say)?;
            cluster_cas = choose_cluster_cas(&published, folder, &found, say)?;
        }
        let dropped = seen.as_ref().filter(|_| undone.is_empty()).map(|seen| dropped_bans(&own, seen, &found));
        Ok(Self {
            config: state.settings.check(changes.check_server)?,
            server_names: state.settings.san.iter().map(|name| name.parse()).collect::<Result<_>>()?,
            bans_to_lift: &dropped.unwrap_or_default() - &state::bans(&state.machines),
            replaces_own_machines: !path.exists() || !own.machines.lines().eq(state.machines.lines()),
            cluster_cas,
            state,
            seen,
            found,
        })
    }

    /// Says what it changes in the cluster, in the operator's words.
    pub fn describe(&self, say: Say) -> Result<()> {
        self.found.state.changes_to(&self.state).iter().for_each(|change| say(change));
        let running = found::certificates(&self.found.secret, "server.pem")?;
        let named = running.first().map(Certificate::named_cluster_cas).unwrap_or_default();
        for pin in self.cluster_cas.iter().filter(|pin| !named.contains(pin)) {
            say(&format!("lets the server introduce the cluster CA {pin}"));
        }
        Ok(())
    }

    /// In the order of applying them. `data` is the machines file's ConfigMap or the Secret, which the pods mount.
    pub fn objects(&self, data: Object) -> Result<Vec<Object>> {
        let Settings { image, server: variables, .. } = &self.state.settings;
        let (cluster_name, port) = (&self.config.identity.cluster_name, settings::port(&self.config)?);
        let mut grant = Grant::built_in(Options { serving_certificates: self.config.features.serving_certificates })?;
        grant.add_users(&self.found.users);
        let settings = workload::with_data("ConfigMap", NAME, json!(variables))?;
        let daemon_set = workload::daemon_set(image, cluster_name, port, variables, &self.state.setup())?;
        Ok(grant.0.into_iter().chain([data, settings, daemon_set]).collect())
    }

    /// The image is for the first source, which is also the server's default.
    pub fn node_image(&self) -> Result<NodeImage<'_>> {
        let source = *self.config.sources.first().context("there is no source")?;
        let is_fresh = (source.check)(&self.config.identity)? == ProofKind::Fresh;
        let certificate = match source.naming {
            Naming::ClientCertificate => ClientCertificate::PerMachine,
            _ if is_fresh && !self.config.features.verify_client_cert => ClientCertificate::None,
            _ => ClientCertificate::Shared,
        };
        let (port, kubeadm) = (settings::port(&self.config)?, self.state.settings.kubeadm.unwrap_or(true));
        Ok(NodeImage { source, server_names: &self.server_names, port, certificate, kubeadm })
    }
}

fn check_same_cluster(folder: &Folder, seen: Option<&Seen>, found: &Found, connection: &Connection) -> Result<()> {
    // Without a memory, `kubeadm` still shows that the folder has been applied to some cluster.
    let was_applied = folder.read_settings()?.is_some_and(|own| own.kubeadm.is_some());
    let own = match seen {
        Some(seen) if seen.cluster != found.uid => format!("{} at {}", seen.cluster, seen.url),
        None if was_applied && found.secret.is_null() && found.state.settings.image.is_empty() => {
            "that it was installed in".to_owned()
        }
        _ => return Ok(()),
    };
    let this = format!("{} at {}", found.uid, connection.server);
    bail!(
        "the folder belongs to the cluster {own}, and this is the cluster {this}; is the kubeconfig's context the \
         right one? If this cluster replaces that one, give --rebuilt"
    )
}

/// One CA in common is enough, so that a rotation can add the new one and later remove the old one.
fn check_same_authority(folder: &Folder, found: &Found) -> Result<()> {
    let (own, running) = (folder.certificates_or(&found.secret, "ca.pem")?, &found.state.public_keys);
    ensure!(
        running.is_empty() || own.iter().any(|own| running.contains(&state::authority(own))),
        "the CA would be replaced, because the cluster's nodes trust one that is not in {}; is the kubeconfig's \
         context the right one? If so, use its own folder or an empty one, or to start afresh and rebuild every \
         image, first delete the Secret kube-system/{NAME}",
        folder.pki().display()
    );
    Ok(())
}

/// What the folder has. A file that it lacks is as it was last seen, or else as the cluster has it.
fn own_state(folder: &Folder, seen: Option<&Seen>, found: &Found, say: Say) -> Result<State> {
    let mut own = seen.map_or(&found.state, |seen| &seen.state).clone();
    match folder.read_settings()? {
        Some(settings) => own.settings = settings,
        None if own.settings.image.is_empty() => {}
        None => {
            say(&format!("the folder takes the cluster's settings: {}", Vec::from_iter(own.settings.facts()).join(" ")))
        }
    }
    if folder.machines().symlink_metadata().is_ok() {
        own.machines = inventory::read_text(&folder.machines())?;
    } else if own.machines.trim().is_empty() {
        own.machines = EMPTY_MACHINES_FILE.to_owned();
    }
    own.public_keys = state::public_keys(&|name| folder.certificates_or(&found.secret, name))?;
    Ok(own)
}

/// Gives what is to be applied, and the changes of the cluster which that would undo.
fn reconcile(own: &State, changes: &Changes, seen: Option<&Seen>, found: &Found, say: Say) -> (State, Vec<String>) {
    let cluster = seen.map_or_else(|| found.state.clone(), |seen| found.state.or(&seen.state));
    let moved_on_from = seen.filter(|seen| found.file.history.age_of(&seen.run).is_some());
    let mut state = moved_on_from.map_or_else(|| own.clone(), |seen| own.following(&cluster, &seen.state, changes));
    for change in own.changes_to(&state) {
        say(&format!("the folder takes a change from the cluster, which {change}"));
    }
    let earlier_names = state.settings.san.clone();
    state.settings = changes.applied_to(state.settings);
    for dropped in earlier_names.iter().filter(|name| !state.settings.san.contains(name)) {
        say(&format!("warning: --san replaces the list, so images that use {dropped} may no longer join"));
    }
    let seen = seen.map_or_else(|| own.presumably_seen(&cluster), |seen| seen.state.facts());
    let undone = state::undone(&state.facts(), &cluster.facts(), &seen, moved_on_from.is_some());
    (state, undone)
}

/// Those that the folder's own file has dropped, now or in a run that did not get to lift them.
fn dropped_bans(own: &State, seen: &Seen, found: &Found) -> Facts {
    let dropped = &state::bans(&seen.state.machines) - &state::bans(&own.machines);
    if seen.is_current(&found.file) { &dropped | &seen.bans_to_lift } else { dropped }
}

/// Gives the cluster CAs that the server will publish.
fn adapt_to_cluster(settings: &mut Settings, connection: &Connection, say: Say) -> Result<Vec<Certificate>> {
    let Connection { api, server: api_url, .. } = connection;
    let kubelet_config = workload::kubelet_config(api)?;
    settings.kubeadm = Some(kubelet_config.is_some());
    match kubelet_config {
        Some(config) if config["rotateCertificates"] == true => say("ok: rotateCertificates"),
        Some(_) => say("warning: kubelets will not renew their certificates; set rotateCertificates: true in the \
                        ConfigMap kube-system/kubelet-config"),
        None => say("not checked: rotateCertificates; this is no kubeadm cluster, so the image must configure kubelet"),
    }
    if let Some(published) = found::published_cas(api, settings.server.contains_key("KUBEAPI_URL"))? {
        return Ok(published);
    }
    ensure!(
        !api_url.is_loopback(),
        "the cluster has no kube-public/cluster-info; tell nodes where its API server is with --set KUBEAPI_URL=URL"
    );
    say(&format!("nodes will use {api_url}, as you do; --set KUBEAPI_URL=URL gives them another address"));
    settings.set("KUBEAPI_URL", &api_url.to_string());
    Ok(found::published_cas(api, true)?.unwrap_or_default())
}

/// Without the CA's key, the server's newest certificate must do as it is.
fn choose_cluster_cas(published: &[Certificate], folder: &Folder, found: &Found, say: Say) -> Result<Vec<CaPin>> {
    let published: Vec<_> = published.iter().map(Certificate::pin).collect();
    let chains = [folder.read_certificates("server.pem")?, found::certificates(&found.secret, "server.pem")?];
    let newest = chains.iter().filter_map(|chain| chain.first()).max_by_key(|leaf| leaf.not_before());
    let Some(named) = newest.map(Certificate::named_cluster_cas).filter(|_| !folder.has_in_pki("ca-key.pem")) else {
        return Ok(published);
    };
    if let Some(pin) = published.iter().find(|pin| !named.contains(pin)) {
        let problem = format!(
            "the server's certificate does not name the cluster CA {pin}, and making it again needs the CA's key, \
             {}/ca-key.pem",
            folder.pki().display()
        );
        // One that names none still lets new nodes join.
        ensure!(named.is_empty(), problem);
        say(&format!("warning: {problem}; until then, joined nodes follow no change of the cluster's CA"));
    }
    Ok(Vec::new())
}
