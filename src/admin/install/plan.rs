//! Deciding what to install, from the command, the folder and the cluster. Nothing is written here.

use anyhow::{Context, Result, ensure};

use super::compare;
use super::folder::{ClientCertificate, Folder, NodeImage};
use super::found::{self, Found};
use super::record::{Seen, Setup};
use super::settings::{self, Changes, Settings};
use super::sides::Sides;
use crate::admin::Say;
use crate::admin::connection::Connection;
use crate::admin::workload::Workload;
use crate::identity::{Naming, ProofKind};
use crate::inventory;
use crate::kube::grant::{Grant, Options};
use crate::kube::manifest::Object;
use crate::pki::{CaPin, Certificate, HostName};
use crate::server::Config;

pub struct Plan {
    pub seen: Option<Seen>,
    pub settings: Settings,
    pub config: Config,
    pub server_names: Vec<HostName>,
    /// What the server's certificate must name. With none, it stays as it is.
    pub cluster_cas: Vec<CaPin>,
    pub machines: String,
    /// Whether `machines` is to replace the folder's file.
    pub replaces_own_machines: bool,
    pub bans_to_lift: Vec<String>,
    users: Vec<String>,
}

impl Plan {
    /// `connection` is `None` if no cluster was asked.
    pub fn make(
        changes: &Changes,
        folder: &Folder,
        found: &Found,
        connection: Option<&Connection>,
        say: Say,
    ) -> Result<Self> {
        let seen = folder.read_seen()?;
        let is_in_history = |seen: &Seen| found.record.runs().any(|run| run == seen.run);
        let has_moved_on = seen.as_ref().is_some_and(is_in_history) && !found.is_applied_by_other;
        let sides = Sides { folder, found, seen: seen.as_ref(), has_moved_on };
        if let Some(connection) = connection.filter(|_| !changes.rebuilt) {
            sides.check_same_cluster(&connection.server.to_string())?;
        }
        let mut undone = sides.compare_keys()?;
        let mut settings = sides.choose_settings(changes, &mut undone, say)?;
        let own_machines = folder.machines().symlink_metadata().ok().map(|_| inventory::read_text(&folder.machines()));
        let own_machines = own_machines.transpose()?;
        let machines = sides.choose_machines(own_machines.as_deref(), &mut undone, say)?;
        undone.iter().for_each(|line| say(line));
        ensure!(
            undone.is_empty() || changes.force,
            "this would undo what the folder has not seen, as listed; bring the folder up to date, with git or by \
             hand, or let --force replace the cluster's version, as after a restore of etcd"
        );
        let mut cluster_cas = Vec::new();
        if let Some(connection) = connection {
            cluster_cas = sides.choose_cluster_cas(&adapt_to_cluster(&mut settings, found, connection, say)?, say)?;
        }
        let is_up_to_date = undone.is_empty();
        Ok(Self {
            config: settings.check(changes.check_server)?,
            server_names: settings.san.iter().map(|name| name.parse()).collect::<Result<_>>()?,
            bans_to_lift: own_machines
                .iter()
                .filter(|_| is_up_to_date)
                .flat_map(|own| sides.dropped_bans(own, &machines))
                .collect(),
            replaces_own_machines: own_machines.is_none_or(|own| !own.lines().eq(machines.lines())),
            users: found.users.clone(),
            cluster_cas,
            machines,
            settings,
            seen,
        })
    }

    /// What it changes in the cluster, in the operator's words.
    pub fn describe(&self, found: &Found) -> Vec<String> {
        let mut changes = compare::describe(found.record.machines().unwrap_or_default(), &self.machines);
        let (old, new) = (found.setup.clone().unwrap_or_default().settings.values(), self.settings.values());
        for (name, value) in new.iter().filter(|(name, value)| old.get(*name) != Some(value)) {
            let earlier = old.get(name).map(|earlier| format!(", from {earlier}")).unwrap_or_default();
            changes.push(format!("sets {name} to {value}{earlier}"));
        }
        changes.extend(old.keys().filter(|name| !new.contains_key(*name)).map(|name| format!("unsets {name}")));
        let named = found.server_certificates.first().map(Certificate::named_cluster_cas).unwrap_or_default();
        let added = self.cluster_cas.iter().filter(|pin| !named.contains(pin));
        changes.extend(added.map(|pin| format!("lets the server introduce the cluster CA {pin}")));
        changes
    }

    pub fn setup(&self, folder: &Folder) -> Result<Setup> {
        let (authorities, server) = (folder.read_certificates("ca.pem")?, folder.read_certificates("server.pem")?);
        Ok(Setup { settings: self.settings.clone(), public_keys: compare::public_keys(&authorities, &server) })
    }

    pub fn grant(&self) -> Result<Vec<Object>> {
        let mut grant = Grant::built_in(Options { serving_certificates: self.config.features.serving_certificates })?;
        grant.add_users(&self.users);
        Ok(grant.0)
    }

    pub fn workload(&self, setup: &str) -> Result<Vec<Object>> {
        let workload = Workload {
            image: &self.settings.image,
            cluster_name: &self.config.identity.cluster_name,
            port: settings::port(&self.config)?,
            variables: &self.settings.server,
            setup,
        };
        workload.objects()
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
        let (port, kubeadm) = (settings::port(&self.config)?, self.settings.kubeadm.unwrap_or(true));
        Ok(NodeImage { source, server_names: &self.server_names, port, certificate, kubeadm })
    }
}

/// Gives the cluster CAs that the server will publish.
fn adapt_to_cluster(
    settings: &mut Settings,
    found: &Found,
    connection: &Connection,
    say: Say,
) -> Result<Vec<Certificate>> {
    let Connection { api, server: api_url, .. } = connection;
    settings.kubeadm = Some(found.kubelet_config.is_some());
    match &found.kubelet_config {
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
