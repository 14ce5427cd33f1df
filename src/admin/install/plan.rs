//! Deciding what to install, from the command, the folder and the cluster. Nothing is written here.

use anyhow::{Context, Result, ensure};

use super::folder::{ClientCertificate, Folder, NodeImage};
use super::found::Found;
use super::settings::{self, ServerCheck, Settings};
use crate::admin::workload::{NAME, Workload};
use crate::admin::{Say, machines};
use crate::identity::{Naming, ProofKind, check_identity};
use crate::inventory::{self, Machines};
use crate::kube::grant::{Grant, Options};
use crate::kube::manifest::Object;
use crate::net::BaseUrl;
use crate::pki::{Certificate, HostName};
use crate::server::Config;

const EMPTY_MACHINES_FILE: &str = include_str!("../../../packaging/kubernetes/machines");
const MAX_CONFIG_MAP_BYTES: usize = 1 << 20;

/// What the command line changes in the folder's settings.
pub struct Changes {
    pub server_names: Vec<HostName>,
    pub image: Option<String>,
    pub variables: Vec<(String, String)>,
    pub check_server: ServerCheck,
}

pub struct Plan {
    pub settings: Settings,
    pub config: Config,
    pub server_names: Vec<HostName>,
    pub machines: String,
    users: Vec<String>,
}

impl Plan {
    /// `api_url` is where the administrator reaches the API server. It is `None` if no cluster was asked.
    pub fn make(
        changes: &Changes,
        folder: &Folder,
        found: &Found,
        api_url: Option<&BaseUrl>,
        say: Say,
    ) -> Result<Self> {
        ensure!(
            keeps_authority(&folder.read_certificates("ca.pem")?, &found.authorities),
            "the CA would be replaced, because the cluster's nodes trust one that is not in {}; use the folder that it \
             was set up from, or to start afresh and rebuild every image, first delete the Secret kube-system/{NAME}",
            folder.pki().display()
        );
        let mut settings = choose_settings(changes, folder, found, say)?;
        if let Some(api_url) = api_url {
            adapt_to_cluster(&mut settings, found, api_url, say)?;
        }
        Ok(Self {
            config: settings.check(changes.check_server)?,
            server_names: settings.san.iter().map(|name| name.parse()).collect::<Result<_>>()?,
            machines: choose_machines(folder, found, say)?,
            users: found.users.clone(),
            settings,
        })
    }

    pub fn grant_options(&self) -> Options {
        Options { serving_certificates: self.config.features.serving_certificates }
    }

    pub fn grant(&self, options: Options) -> Result<Vec<Object>> {
        let mut grant = Grant::built_in(options)?;
        grant.add_users(&self.users);
        Ok(grant.0)
    }

    pub fn workload(&self) -> Result<Vec<Object>> {
        let workload = Workload {
            image: &self.settings.image,
            cluster_name: &self.config.identity.cluster_name,
            port: settings::port(&self.config)?,
            variables: &self.settings.server,
            machines: &self.machines,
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

/// One CA in common is enough, so that a rotation can add the new one and later remove the old one.
fn keeps_authority(ours: &[Certificate], running: &[Certificate]) -> bool {
    let is_running = |ours: &Certificate| running.iter().any(|it| it.public_key() == ours.public_key());
    running.is_empty() || ours.iter().any(is_running)
}

fn choose_settings(changes: &Changes, folder: &Folder, found: &Found, say: Say) -> Result<Settings> {
    let earlier = folder.read_settings()?.or_else(|| {
        found.settings.clone().inspect(|_| say("taking over the image and the settings of the running DaemonSet"))
    });
    let is_new = earlier.is_none();
    let mut settings = earlier.unwrap_or_default();
    if !changes.server_names.is_empty() {
        let names = changes.server_names.iter().map(HostName::to_string).collect();
        for dropped in std::mem::replace(&mut settings.san, names).iter().filter(|name| !settings.san.contains(name)) {
            say(&format!("warning: --san replaces the list, so images that use {dropped} may no longer join"));
        }
    } else if settings.san.is_empty() {
        let certificates = [folder.read_certificates("server.pem")?, found.server_certificates.clone()].concat();
        let names = certificates.iter().map(Certificate::host_names).find(|names| !names.is_empty());
        settings.san = names.iter().flatten().map(HostName::to_string).collect();
    }
    if let Some(image) = &changes.image {
        settings.image.clone_from(image);
    }
    changes.variables.iter().for_each(|(name, value)| settings.set(name, value));
    if is_new && settings.prefer_images_without_secret(&settings.check(changes.check_server)?)? {
        say("images will hold no secret; --set FEATURES=verify-client-cert also asks for a shared certificate");
    }
    Ok(settings)
}

fn adapt_to_cluster(settings: &mut Settings, found: &Found, api_url: &BaseUrl, say: Say) -> Result<()> {
    settings.kubeadm = Some(found.kubelet_config.is_some());
    match &found.kubelet_config {
        Some(config) if config.rotate_certificates => say("ok: rotateCertificates"),
        Some(_) => say("warning: kubelets will not renew their certificates; set rotateCertificates: true in the \
                        ConfigMap kube-system/kubelet-config"),
        None => say("not checked: rotateCertificates; this is no kubeadm cluster, so the image must configure kubelet"),
    }
    if !found.has_cluster_info && !settings.server.contains_key("KUBEAPI_URL") {
        ensure!(
            !api_url.is_loopback(),
            "the cluster has no kube-public/cluster-info; tell nodes where its API server is with --set KUBEAPI_URL=URL"
        );
        say(&format!("nodes will use {api_url}, as you do; --set KUBEAPI_URL=URL gives them another address"));
        settings.set("KUBEAPI_URL", &api_url.to_string());
    }
    Ok(())
}

/// A folder without a machines file gets the cluster's, so that no enrolment and no ban is lost.
fn choose_machines(folder: &Folder, found: &Found, say: Say) -> Result<String> {
    let path = folder.machines();
    let running = found.machines.as_deref().filter(|text| !text.trim().is_empty());
    let text = match path.symlink_metadata() {
        Ok(_) => inventory::read_text(&path)?,
        Err(_) => running.unwrap_or(EMPTY_MACHINES_FILE).to_owned(),
    };
    ensure!(text.len() <= MAX_CONFIG_MAP_BYTES, "{} is over the 1 MiB that a ConfigMap holds", path.display());
    let machines = machines::check(&text, &path, say)?;
    let running = running.and_then(|text| Machines::parse(text, check_identity).ok()).unwrap_or_default();
    let kept: Vec<_> = machines.bans().collect();
    for ban in running.bans().filter(|ban| !kept.contains(ban)) {
        say(&format!("{} lifts the ban on {ban}", path.display()));
    }
    Ok(text)
}
