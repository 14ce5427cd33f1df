//! `--kubeadm`: leaves the files that `kubeadm join` would, so that the stock `kubelet.service`
//! starts and `kubeadm upgrade node` works.
//!
//! A join writes them all. After that they belong to kubeadm, and only a missing or damaged one
//! is written again, or one that names another runtime than `--cri-socket`.

mod cluster;
mod config;
mod cri;
mod disk;
mod flags;
mod socket;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use super::api_server::ApiServer;
use super::change::Change;
use super::notes::warn_once;
use super::patience::Wait;
use crate::base::files::PUBLIC;
use crate::base::retry::{AttemptError, OrRetry};
use crate::pki::pem;
use crate::protocol::NodeName;
use cluster::SocketPlace;
use config::KubeletConfig;
pub use disk::CA;
use disk::KubeadmFiles;
pub use socket::CriSocket;

pub const BOOTSTRAP_KUBECONFIG: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
pub const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

pub struct KubeadmSettings {
    /// `--cri-socket`
    socket: Option<CriSocket>,
}

impl KubeadmSettings {
    pub fn new(cri_socket: Option<&str>) -> Result<Self> {
        Ok(Self { socket: cri_socket.map(str::parse).transpose().context("--cri-socket")? })
    }

    /// The runtime that kubelet is to use. A joined node leaves its own only for one that is named and answers.
    pub fn runtime(&self, has_joined: bool) -> Result<CriSocket, AttemptError> {
        let in_use = KubeadmFiles::read().socket_in_use().filter(|it| has_joined || it.check_answers().is_ok());
        let Some(named) = self.socket.clone() else { return in_use.map_or_else(CriSocket::detect, Ok) };
        if let Some(in_use) = in_use.filter(|in_use| has_joined && *in_use != named)
            && let Err(error) = named.check_answers()
        {
            warn_once(format!("kubelet stays with {in_use}, because {error:#}"));
            return Ok(in_use);
        }
        Ok(named)
    }
}

pub struct Node<'a> {
    pub name: &'a NodeName,
    pub socket: &'a CriSocket,
    /// It has the new token in a join, and else kubelet's certificate.
    pub api_server: &'a ApiServer,
    pub wait: Wait,
}

#[derive(Default)]
pub struct Files {
    pub changes: Vec<Change>,
    /// Where kubelet needs the cluster's CA.
    pub ca_files: Vec<PathBuf>,
}

impl Files {
    fn new(config: &KubeletConfig, changes: Vec<Change>) -> Self {
        Self { changes, ca_files: [CA.into()].into_iter().chain(disk::client_ca_path(config)).collect() }
    }
}

pub fn files_for_a_join(node: &Node) -> Result<Files, AttemptError> {
    let (config, place) = fetch_config(node)?;
    let mut changes = record_socket_and_name(KubeadmFiles::read(), node, place);
    changes.extend(replace_config(&config, &free_backup_ending(), "from the cluster"));
    Ok(Files::new(&config, changes))
}

/// The first copy of `config.yaml` may be the image's own, so a later join must not overwrite it.
fn free_backup_ending() -> String {
    let mut ending = "replaced".to_owned();
    let mut number = 1;
    while Path::new(&format!("{}.{ending}", disk::CONFIG)).exists() {
        number += 1;
        ending = format!("replaced-{number}");
    }
    ending
}

/// For a node that has joined.
pub fn files_to_repair(node: &Node) -> Result<Files, AttemptError> {
    let disk = KubeadmFiles::read();
    let is_new_runtime = disk.socket_in_use().is_some_and(|in_use| in_use != *node.socket);
    let (config, mut changes) = match &disk.config {
        Ok(config) if is_new_runtime && config.socket().is_some() => {
            let config = config.clone().with_socket(node.socket).or_stop()?;
            let change =
                Change::write(disk::CONFIG, config.text(), PUBLIC, &format!("for the runtime {}", node.socket));
            (config, Vec::from_iter(change))
        }
        Ok(config) => (config.clone(), Vec::new()),
        Err(why) => {
            let (config, _) = fetch_config(node).map_err(|error| error.context(format!("{why:#}")))?;
            let changes = replace_config(&config, "damaged", &format!("from the cluster: {why:#}"));
            (config, changes)
        }
    };
    if !disk.can_be_upgraded() {
        match cluster::socket_place(node.api_server, node.wait) {
            Ok(place) => changes.extend(record_socket_and_name(disk, node, place)),
            Err(error) => {
                warn_once(format!(
                    "the files for `kubeadm upgrade node` must wait for the next run: {:#}",
                    error.error()
                ));
            }
        }
    } else if is_new_runtime {
        let place = if disk.instance_socket.is_ok() { SocketPlace::Either } else { SocketPlace::Flag };
        changes.extend(record_socket_and_name(disk, node, place));
    }
    Ok(Files::new(&config, changes))
}

/// Only where kubelet needs the cluster's CA, with no other change.
pub fn ca_files_in_use() -> Files {
    KubeadmFiles::read().config.map(|config| Files::new(&config, Vec::new())).unwrap_or_default()
}

/// For a dry run: whether kubelet would find its `runtime`, which is `None` without `--kubeadm`. Then there is nothing
/// to say, unless kubeadm's drop-in starts kubelet with files that we do not write.
pub fn check(runtime: Option<Result<CriSocket, AttemptError>>, has_joined: bool) -> Option<Result<String>> {
    let Some(runtime) = runtime else { return disk::kubelet_needs_config().then(check_files_of_the_image) };
    let files = if has_joined { "kubelet would have its files" } else { "a join would write kubelet's files" };
    let socket = runtime.map_err(|error| anyhow!("{:#}", error.error()));
    Some(socket.and_then(|socket| socket.check_serves_cri().map(|()| format!("{files}, for the runtime {socket}"))))
}

/// A top-level switch of the configuration that kubelet has now, if it has one and that sets it.
pub fn kubelet_switch(key: &str) -> Option<bool> {
    KubeadmFiles::read().config.ok()?.switch(key)
}

fn check_files_of_the_image() -> Result<String> {
    let load_ca = |path: PathBuf| pem::read_certificates(&path).context("kubelet would exit without its clientCAFile");
    let checked = KubeadmFiles::read().config.and_then(|config| disk::client_ca_path(&config).map(load_ca).transpose());
    checked.map_err(|error| anyhow!("{error:#}; put the file there, or have --kubeadm (KUBEADM=true) fetch it"))?;
    Ok(format!("{} and its clientCAFile load", disk::CONFIG))
}

/// The cluster's configuration, with what kubeadm adds on a node.
fn fetch_config(node: &Node) -> Result<(KubeletConfig, SocketPlace), AttemptError> {
    let mut config = cluster::kubelet_config(node.api_server, node.wait)?;
    let place = cluster::socket_place(node.api_server, node.wait)?;
    if Path::new(disk::RESOLVED_CONF).exists() {
        config = config.with_default_resolv_conf(disk::RESOLVED_CONF).or_stop()?;
    }
    if place != SocketPlace::Flag {
        config = config.with_socket(node.socket).or_stop()?;
    }
    Ok((config, place))
}

/// What is there may be an operator's work, so it is kept beside the new file, with this `ending`.
fn replace_config(config: &KubeletConfig, ending: &str, purpose: &str) -> Vec<Change> {
    let Some(write) = Change::write(disk::CONFIG, config.text(), PUBLIC, purpose) else { return Vec::new() };
    let mut changes = Vec::new();
    if let Ok(earlier) = std::fs::read(disk::CONFIG) {
        let backup = format!("{}.{ending}", disk::CONFIG);
        changes.extend(Change::write(backup, earlier, PUBLIC, "to keep the earlier config.yaml"));
    }
    changes.push(write);
    changes
}

fn record_socket_and_name(disk: KubeadmFiles, Node { name, socket, .. }: &Node, place: SocketPlace) -> Vec<Change> {
    let (mut changes, purpose) = (Vec::new(), format!("for the name {name} and the runtime {socket}"));
    // kubeadm believes an instance file wherever it finds one, so one that is there must be right.
    if place != SocketPlace::Flag || Path::new(disk::INSTANCE_CONFIG).exists() {
        let text = format!("containerRuntimeEndpoint: \"{socket}\"\n");
        changes.extend(Change::write(disk::INSTANCE_CONFIG, text, PUBLIC, &purpose));
    }
    // A kubeadm that ignores the instance file leaves kubelet with the flag, or else with its default.
    let needs_flag = place == SocketPlace::Flag || place == SocketPlace::Either && !socket.is_kubelets_default();
    let flags = disk.flags.unwrap_or_default().for_node(name, needs_flag.then_some(socket));
    changes.extend(Change::write(disk::FLAGS, flags.to_string(), PUBLIC, &purpose));
    changes
}
