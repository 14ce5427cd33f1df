//! The files that `kubeadm join` leaves, as they are now.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::config::KubeletConfig;
use super::flags::KubeletFlags;
use super::instance;
use super::socket::CriSocket;
use crate::base::files;
use crate::pki::{Certificate, pem};

pub const CA: &str = "/etc/kubernetes/pki/ca.crt";
pub const CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const INSTANCE_CONFIG: &str = "/var/lib/kubelet/instance-config.yaml";
pub const FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";

/// While systemd-resolved runs, it lists the real name servers here. Pods cannot reach its stub.
pub const RESOLVED_CONF: &str = "/run/systemd/resolve/resolv.conf";
const API_SERVER_MANIFEST: &str = "/etc/kubernetes/manifests/kube-apiserver.yaml";
const UNIT_FOLDERS: [&str; 3] = ["/etc/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"];
const KUBEADM_DROP_IN: &str = "kubelet.service.d/10-kubeadm.conf";

/// Each error says why that file is of no use.
pub struct KubeadmFiles {
    pub ca: Result<Vec<Certificate>>,
    pub config: Result<KubeletConfig>,
    pub instance_socket: Result<CriSocket>,
    pub flags: Result<KubeletFlags>,
}

impl KubeadmFiles {
    pub fn read() -> Self {
        Self {
            ca: pem::read_certificates(Path::new(CA)),
            config: read(CONFIG, KubeletConfig::parse),
            instance_socket: read(INSTANCE_CONFIG, instance::parse),
            flags: read(FLAGS, KubeletFlags::parse),
        }
    }

    /// The socket that `kubeadm upgrade node` would leave kubelet with.
    pub fn recorded_socket(&self) -> Option<CriSocket> {
        let in_flags = self.flags.as_ref().ok().and_then(KubeletFlags::socket);
        in_flags.or_else(|| self.instance_socket.as_ref().ok().cloned())
    }

    /// Whether `kubeadm upgrade node` would find what it needs beside `config.yaml`.
    pub fn can_be_upgraded(&self) -> bool {
        let instance_is_damaged = self.instance_socket.as_ref().is_err_and(|error| !files::is_missing(error));
        self.flags.is_ok() && self.recorded_socket().is_some() && !instance_is_damaged
    }
}

fn read<T>(path: &str, parse: fn(&str) -> Result<T>) -> Result<T> {
    parse(&files::read_text(Path::new(path))?).with_context(|| format!("{path} is damaged"))
}

/// Leaves a file alone that is right already, as it may be on a read-only mount.
pub fn write(path: &str, content: &str) -> Result<()> {
    files::update(Path::new(path), content.as_bytes(), files::PUBLIC).map(drop)
}

/// Kubelet exits without its `clientCAFile`. With `writes_ca`, the usual one counts as present.
pub fn check_client_ca(config: &KubeletConfig, writes_ca: bool) -> Result<()> {
    // Kubelet takes a relative path from the folder of its configuration.
    let Some(path) = config.client_ca_file().map(|file| Path::new(CONFIG).with_file_name(file)) else { return Ok(()) };
    if !(writes_ca && path == Path::new(CA)) {
        pem::read_certificates(&path).context("kubelet would exit, because its clientCAFile is of no use")?;
    }
    Ok(())
}

pub fn check_runtime(socket: &CriSocket) -> Result<()> {
    ensure!(
        socket.path().exists(),
        "no container runtime is at {socket}; start it, or name its socket in --cri-socket"
    );
    Ok(())
}

pub fn is_control_plane() -> bool {
    Path::new(API_SERVER_MANIFEST).exists()
}

/// Whether kubeadm's drop-in starts kubelet with `config.yaml`.
pub fn kubelet_needs_config() -> bool {
    let drop_in =
        UNIT_FOLDERS.iter().find_map(|folder| files::read_text(&Path::new(folder).join(KUBEADM_DROP_IN)).ok());
    drop_in.is_some_and(|text| text.contains(CONFIG))
}
