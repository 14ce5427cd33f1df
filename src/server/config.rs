//! The server's configuration.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use ipnet::IpNet;

use crate::identity::{ServerSettings, Source};
use crate::net::BaseUrl;
use crate::pki::HostName;

pub struct Config {
    /// At least one. A client that does not name its source gets the first.
    pub sources: Vec<&'static Source>,
    pub identity: ServerSettings,
    pub features: Features,
    pub listen: String,
    pub serving: ServingSource,
    /// `None` only with `verify-client-cert` off.
    pub client_ca: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
    pub machines: Option<PathBuf>,
    /// What nodes that follow the server are told, in place of the address in `cluster-info`.
    pub api_url: Option<BaseUrl>,
    /// Where a node may have addresses that neither its cloud nor the machines file vouches for.
    pub node_networks: Vec<IpNet>,
    pub token_ttl: Duration,
    pub authorization_timeout: Duration,
    pub certificate_ttl: Duration,
}

pub struct ServingSource {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// If set, the files are a CA, which issues a certificate for these names and the masters'.
    pub issue_for: Option<Vec<HostName>>,
}

#[derive(Clone, Copy)]
pub struct Features {
    pub verify_registration: bool,
    pub verify_ip: bool,
    pub verify_iam_profile: bool,
    pub verify_client_cert: bool,
    pub bind_node_name: bool,
    pub serving_certificates: bool,
}

impl Default for Features {
    fn default() -> Self {
        Self {
            verify_registration: true,
            verify_ip: true,
            verify_iam_profile: false,
            verify_client_cert: true,
            bind_node_name: true,
            serving_certificates: false,
        }
    }
}

impl Features {
    /// Applies `NAME` or `NAME=BOOL`.
    pub fn set(&mut self, setting: &str) -> Result<()> {
        let (name, value) = setting.split_once('=').unwrap_or((setting, "true"));
        let on = match value.trim().to_ascii_lowercase().as_str() {
            "true" | "t" | "1" => true,
            "false" | "f" | "0" => false,
            _ => bail!("--feature {setting:?}: the value must be true or false"),
        };
        match name.trim() {
            "verify-registration" => self.verify_registration = on,
            "verify-ip" => self.verify_ip = on,
            "verify-iam-profile" => self.verify_iam_profile = on,
            "verify-client-cert" => self.verify_client_cert = on,
            "bind-node-name" => self.bind_node_name = on,
            "serving-certificates" => self.serving_certificates = on,
            "verify-signature" if on => {}
            "verify-signature" => bail!("--feature verify-signature cannot be turned off"),
            _ => bail!(
                "--feature {name:?} is not one of verify-registration, verify-ip, verify-signature, \
                 verify-iam-profile, verify-client-cert, bind-node-name, serving-certificates"
            ),
        }
        Ok(())
    }
}
