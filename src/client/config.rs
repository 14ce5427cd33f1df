//! What the command line tells the client.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::kubeadm::KubeadmSettings;
use super::kubelet::KubeletPaths;
use super::tls_files::TlsPaths;
use crate::identity::{NodeSettings, Source};
use crate::net::BaseUrl;

pub struct Config {
    pub source: &'static Source,
    pub identity: NodeSettings,
    /// Whether `--node-name` was given, and the name is not just the hostname.
    pub name_is_explicit: bool,
    pub servers: Vec<BaseUrl>,
    pub tls: TlsPaths,
    /// `None` if the node follows the server.
    pub api_url: Option<BaseUrl>,
    pub kubelet: KubeletPaths,
    /// For what must outlast a reboot.
    pub state_dir: PathBuf,
    /// For what one run tells the next until a reboot. It is in memory, so writing there wears out no disk.
    pub runtime_dir: Option<PathBuf>,
    /// `Some` with `--kubeadm`.
    pub kubeadm: Option<KubeadmSettings>,
    pub interval: Duration,
    pub timeout: Duration,
}

impl Config {
    /// For a note that the next run must find even if there is no runtime folder.
    pub fn folder_between_runs(&self) -> &Path {
        self.runtime_dir.as_deref().unwrap_or(&self.state_dir)
    }

    /// Whether the cluster's address comes from the server.
    pub fn follows(&self) -> bool {
        self.api_url.is_none()
    }
}
