//! The client: gets kubelet a bootstrap token if it needs one, and exits.

mod attempt;
pub mod dry_run;
mod join;
pub mod kubeadm;
mod kubelet;
mod trust;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use log::{debug, info, warn};

use crate::base::failure::{Failure, OrFail};
use crate::base::files;
use crate::base::time::Deadline;
use crate::identity::{NodeSettings, Source};
use crate::kube::kubeconfig;
use crate::net::BaseUrl;
use attempt::Granted;
use kubelet::Standing;
pub use kubelet::{check_fits_environment_file, is_kubelets_own};
use trust::TlsFiles;

pub struct Config {
    pub source: &'static Source,
    pub identity: NodeSettings,
    /// Whether `--node-name` was given, and the name is not just the hostname.
    pub name_is_explicit: bool,
    pub servers: Vec<BaseUrl>,
    pub server_ca: PathBuf,
    pub private_key: Option<PathBuf>,
    pub api_url: BaseUrl,
    pub api_ca: PathBuf,
    pub bootstrap_kubeconfig: PathBuf,
    pub kubelet_kubeconfig: Option<PathBuf>,
    pub kubelet_env: Option<PathBuf>,
    pub interval: Duration,
    pub timeout: Duration,
}

pub fn run(config: &Config) -> Result<(), Failure> {
    let deadline = Deadline::after(config.timeout);
    let mut verifier = (config.source.verifier)(&config.identity).or_misconfigured()?;
    match kubelet::examine(config, &mut *verifier)? {
        Standing::Ready(ready) => {
            if let Err(doubt) = ready.check_issuer(config) {
                warn!("{doubt:#}");
            }
            kubelet::hand_over_name(config, &ready.name).or_give_up()?;
            info!("skipped: {ready}");
            return Ok(());
        }
        Standing::NeedsToken(why) => debug!("kubelet needs a token: {why:#}"),
    }
    let (granted, files) = join::until_granted(config, &mut *verifier, deadline)?;
    save(config, &granted, &files).or_give_up()
}

fn save(config: &Config, granted: &Granted, files: &TlsFiles) -> Result<()> {
    let Granted { name, token, request_id } = granted;
    let token = anyhow::Context::context(token.as_ref(), "the server gave no token")?;
    let kubeconfig = kubeconfig::bootstrap(&config.api_url, &files.api_roots, token)?;
    // The name goes first, so that kubelet never finds a token without it.
    kubelet::hand_over_name(config, name)?;
    files::replace(&config.bootstrap_kubeconfig, kubeconfig.expose().as_bytes())?;
    let (id, path) = (token.id, config.bootstrap_kubeconfig.display());
    info!("authorized as {name} (request {request_id}): wrote the token {id} to {path}; start kubelet under that name");
    Ok(())
}
