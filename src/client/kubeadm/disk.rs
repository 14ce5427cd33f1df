//! The files that `kubeadm join` leaves, as they are now.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::config::KubeletConfig;
use super::flags::KubeletFlags;
use super::socket::CriSocket;
use crate::base::files;
use crate::base::text::documents;

pub const CA: &str = "/etc/kubernetes/pki/ca.crt";
pub const CONFIG: &str = "/var/lib/kubelet/config.yaml";
/// kubeadm lays this over the cluster's configuration. Kubelet never reads it.
pub const INSTANCE_CONFIG: &str = "/var/lib/kubelet/instance-config.yaml";
pub const FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";

/// While systemd-resolved runs, it lists the real name servers here. Pods cannot reach its stub.
pub const RESOLVED_CONF: &str = "/run/systemd/resolve/resolv.conf";
const UNIT_FOLDERS: [&str; 3] = ["/etc/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"];
const KUBEADM_DROP_IN: &str = "kubelet.service.d/10-kubeadm.conf";

/// Each error says why that file is of no use.
pub struct KubeadmFiles {
    pub config: Result<KubeletConfig>,
    pub instance_socket: Result<CriSocket>,
    pub flags: Result<KubeletFlags>,
}

impl KubeadmFiles {
    pub fn read() -> Self {
        Self {
            config: read(CONFIG, KubeletConfig::parse),
            instance_socket: read(INSTANCE_CONFIG, parse_instance_config),
            flags: read(FLAGS, KubeletFlags::parse),
        }
    }

    /// The socket that `kubeadm upgrade node` would leave kubelet with.
    fn recorded_socket(&self) -> Option<CriSocket> {
        let in_flags = self.flags.as_ref().ok().and_then(KubeletFlags::socket);
        in_flags.or_else(|| self.instance_socket.as_ref().ok().cloned())
    }

    pub fn socket_in_use(&self) -> Option<CriSocket> {
        self.recorded_socket().or_else(|| self.config.as_ref().ok()?.socket())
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

fn parse_instance_config(text: &str) -> Result<CriSocket> {
    let document = documents(text)?.pop().unwrap_or_default();
    document["containerRuntimeEndpoint"].as_str().context("it has no containerRuntimeEndpoint")?.parse()
}

/// Kubelet takes a relative path from the folder of its configuration.
pub fn client_ca_path(config: &KubeletConfig) -> Option<PathBuf> {
    config.client_ca_file().map(|file| Path::new(CONFIG).with_file_name(file))
}

/// Whether kubeadm's drop-in starts kubelet with `config.yaml`.
pub fn kubelet_needs_config() -> bool {
    let drop_in =
        UNIT_FOLDERS.iter().find_map(|folder| files::read_text(&Path::new(folder).join(KUBEADM_DROP_IN)).ok());
    drop_in.is_some_and(|text| text.contains(CONFIG))
}
