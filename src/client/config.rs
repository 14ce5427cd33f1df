//! What the command line tells the client.

use std::path::PathBuf;
use std::time::Duration;

use super::kubeadm;
use crate::identity::{NodeSettings, Source};
use crate::net::BaseUrl;

pub struct Config {
    pub source: &'static Source,
    pub identity: NodeSettings,
    /// Whether `--node-name` was given, and the name is not just the hostname.
    pub name_is_explicit: bool,
    pub servers: Vec<BaseUrl>,
    pub server_ca: PathBuf,
    pub private_key: Option<PathBuf>,
    /// `None` if the node follows the server.
    pub api_url: Option<BaseUrl>,
    /// `None` only if the node follows the server and has not pinned the cluster's CA.
    pub api_ca: Option<PathBuf>,
    pub bootstrap_kubeconfig: PathBuf,
    /// The places where kubelet may keep its own kubeconfig.
    pub kubelet_kubeconfigs: Vec<PathBuf>,
    pub kubelet_cert_dir: Option<PathBuf>,
    pub kubelet_env: Option<PathBuf>,
    pub state_dir: PathBuf,
    /// `Some` with `--kubeadm`.
    pub kubeadm: Option<kubeadm::Settings>,
    pub interval: Duration,
    pub timeout: Duration,
}

impl Config {
    /// Whether the cluster's address comes from the server.
    pub fn follows(&self) -> bool {
        self.api_url.is_none()
    }
}
