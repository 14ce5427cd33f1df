//! `--kubeadm`: leaves the files that `kubeadm join` would, so that the stock `kubelet.service`
//! starts and `kubeadm upgrade node` works.
//!
//! A join writes them all. After that they belong to kubeadm, and only a missing or damaged one
//! is written again.

mod cluster;
mod config;
mod disk;
mod flags;
mod instance;
mod socket;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use log::{info, warn};

use crate::base::files;
use crate::base::retry::{AttemptError, OrRetry};
use crate::base::time::Deadline;
use crate::kube::Api;
use crate::pki::{Certificate, pem};
use crate::protocol::NodeName;
use cluster::SocketPlace;
use config::KubeletConfig;
use disk::KubeadmFiles;
use socket::CriSocket;

pub const BOOTSTRAP_KUBECONFIG: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
pub const KUBELET_KUBECONFIG: &str = "/etc/kubernetes/kubelet.conf";

/// The limit for a call that only `kubeadm upgrade node` needs. It is short, because kubelet waits for us at boot.
const OPTIONAL_CALL_TIMEOUT: Duration = Duration::from_secs(2);
const DAMAGED_CONFIG: &str = "/var/lib/kubelet/config.yaml.damaged";

pub struct Settings {
    socket: CriSocket,
}

impl Settings {
    pub fn new(cri_socket: Option<&str>) -> Result<Self> {
        let socket = cri_socket.map(str::parse).transpose().context("--cri-socket")?;
        Ok(Self { socket: socket.unwrap_or_else(CriSocket::containerd) })
    }

    pub fn cri_socket(&self) -> &str {
        self.socket.as_str()
    }
}

/// This machine and its cluster. `api` has the new token in a join, and else kubelet's certificate.
pub struct Node<'a> {
    pub name: &'a NodeName,
    pub api: &'a Api,
    pub roots: &'a [Certificate],
    pub deadline: Deadline,
}

/// Fetches and checks everything, and only then writes. The caller writes the token afterwards.
pub fn join(settings: &Settings, node: &Node) -> Result<(), AttemptError> {
    let (config, place) = fetch_config(node, &settings.socket)?;
    update_ca(node.roots).or_stop()?;
    record_socket_and_name(KubeadmFiles::read(), node.name, &settings.socket, place).or_stop()?;
    disk::write(disk::CONFIG, config.text()).or_stop()
}

/// For a node that has joined. It makes no call while the files are whole.
pub fn repair(settings: &Settings, node: &Node) -> Result<(), AttemptError> {
    let disk = KubeadmFiles::read();
    let socket = socket_in_use(&disk, settings);
    if let Err(why) = &disk.ca {
        write_ca(node.roots).or_stop()?;
        info!("wrote {} again: {why:#}", disk::CA);
    }
    if let Err(why) = &disk.config {
        let (config, _) = fetch_config(node, &socket).map_err(|error| error.context(format!("{why:#}")))?;
        // It may be an operator's edit with a typo in it.
        let kept = std::fs::copy(disk::CONFIG, DAMAGED_CONFIG).map(|_| format!("; it is kept as {DAMAGED_CONFIG}"));
        disk::write(disk::CONFIG, config.text()).or_stop()?;
        info!("fetched {} again: {why:#}{}", disk::CONFIG, kept.unwrap_or_default());
    }
    if !disk.can_be_upgraded() {
        match cluster::socket_place(node.api, node.deadline.within(OPTIONAL_CALL_TIMEOUT)) {
            Ok(place) => {
                record_socket_and_name(disk, node.name, &socket, place).or_stop()?;
                info!("recorded the name {} and the runtime {socket} for `kubeadm upgrade node`", node.name);
            }
            Err(error) => warn!("the files for `kubeadm upgrade node` must wait for the next run: {:#}", error.error()),
        }
    }
    Ok(())
}

/// Writes the cluster's CA bundle to `ca.crt`. On a master a readable file is left alone, because it is used to sign.
pub fn update_ca(roots: &[Certificate]) -> Result<()> {
    let present = pem::read_certificates(Path::new(disk::CA));
    let stays = present.is_ok_and(|present| present == roots || disk::is_control_plane());
    if stays { Ok(()) } else { write_ca(roots) }
}

/// For a dry run: whether kubelet would find its files after a real one. `joined` is `None` if a join
/// would come first. There is nothing to say without `--kubeadm`, unless kubeadm's drop-in starts kubelet.
pub fn check(settings: Option<&Settings>, joined: Option<&Node>) -> Option<Result<String>> {
    match (settings, joined) {
        (Some(settings), Some(node)) => Some(check_repair(settings, node)),
        (Some(Settings { socket }), None) => Some(disk::check_runtime(socket).map(|()| {
            format!("a join would write {} and {} from the cluster, for the runtime {socket}", disk::CA, disk::CONFIG)
        })),
        (None, _) => disk::kubelet_needs_config().then(check_baked_files),
    }
}

fn check_repair(settings: &Settings, node: &Node) -> Result<String> {
    let disk = KubeadmFiles::read();
    let socket = socket_in_use(&disk, settings);
    disk::check_runtime(&socket)?;
    match &disk.config {
        Ok(config) => disk::check_client_ca(config, true)?,
        Err(why) => drop(fetch_config(node, &socket).map_err(|error| anyhow!("{why:#}; {:#}", error.error()))?),
    }
    let states =
        [(disk::CA, disk.ca.is_ok()), (disk::CONFIG, disk.config.is_ok()), (disk::FLAGS, disk.can_be_upgraded())];
    let lacking: Vec<_> = states.into_iter().filter_map(|(path, is_whole)| (!is_whole).then_some(path)).collect();
    Ok(if lacking.is_empty() {
        format!("kubelet's files are whole, for the runtime {socket}")
    } else {
        format!("would write {} again", lacking.join(" and "))
    })
}

fn check_baked_files() -> Result<String> {
    let checked = KubeadmFiles::read().config.and_then(|config| disk::check_client_ca(&config, false));
    checked.map_err(|error| anyhow!("{error:#}; put the file there, or have --kubeadm (KUBEADM=true) fetch it"))?;
    Ok(format!("{} and its clientCAFile load", disk::CONFIG))
}

/// A joined node goes on with the runtime that it has, even if the setting is left at its default.
fn socket_in_use(disk: &KubeadmFiles, settings: &Settings) -> CriSocket {
    let in_config = || disk.config.as_ref().ok()?.socket();
    disk.recorded_socket().or_else(in_config).unwrap_or_else(|| settings.socket.clone())
}

/// The cluster's configuration, with what kubeadm adds on a node.
fn fetch_config(node: &Node, socket: &CriSocket) -> Result<(KubeletConfig, SocketPlace), AttemptError> {
    let mut config = cluster::kubelet_config(node.api, node.deadline)?;
    let place = cluster::socket_place(node.api, node.deadline)?;
    if Path::new(disk::RESOLVED_CONF).exists() {
        config = config.with_default_resolv_conf(disk::RESOLVED_CONF).or_stop()?;
    }
    if place == SocketPlace::InstanceConfig {
        config = config.with_socket(socket).or_stop()?;
    }
    disk::check_client_ca(&config, true).or_stop()?;
    Ok((config, place))
}

fn write_ca(roots: &[Certificate]) -> Result<()> {
    disk::write(disk::CA, &pem::encode_certificates(roots)?)
}

fn record_socket_and_name(disk: KubeadmFiles, name: &NodeName, socket: &CriSocket, place: SocketPlace) -> Result<()> {
    // kubeadm believes an instance file wherever it finds one, so one that is there must be right.
    if place == SocketPlace::InstanceConfig || !disk.instance_socket.as_ref().is_err_and(files::is_missing) {
        disk::write(disk::INSTANCE_CONFIG, &instance::text(socket))?;
    }
    let flags = disk.flags.unwrap_or_default().for_node(name, (place == SocketPlace::Flag).then_some(socket));
    disk::write(disk::FLAGS, &flags.to_string())
}
