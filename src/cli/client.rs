use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use argh::{ArgsInfo, FromArgs};

use super::identity::{DEFAULT_TPM, node_name};
use super::{items, parse};
use crate::base::failure::{Failure, OrFail};
use crate::base::time::parse_duration;
use crate::client::{self, Config, dry_run};
use crate::identity::{NodeSettings, Source};
use crate::net::BaseUrl;
use crate::protocol::NodeName;

/// On a node, before kubelet: get a bootstrap token if kubelet needs one.
#[derive(FromArgs, ArgsInfo)]
#[argh(subcommand, name = "client")]
pub struct Flags {
    /// how this machine proves who it is: aws, azure, gcp, tpm, x509 or alwaysallow [$AUTHORIZER]
    #[argh(option, from_str_fn(parse))]
    authorizer: &'static Source,
    /// the URL of a server; repeat it or separate with commas [$NODE_AUTHORIZER_URL]
    #[argh(option, arg_name = "url")]
    node_url: Vec<String>,
    /// the URL of the API server, for the kubeconfig [$KUBEAPI_URL]
    #[argh(option, arg_name = "url")]
    kubeapi_url: String,
    /// the API server's CA, for the kubeconfig; default: --tls-client-ca [$KUBEAPI_CA]
    #[argh(option, arg_name = "file")]
    kubeapi_ca: Option<PathBuf>,
    /// the bootstrap kubeconfig to write; default: /var/lib/kubelet/bootstrap-kubeconfig [$KUBECONFIG_BOOTSTRAP]
    #[argh(option, arg_name = "file", default = "\"/var/lib/kubelet/bootstrap-kubeconfig\".into()")]
    kubeconfig: PathBuf,
    /// the CA of the servers' certificates [$TLS_CLIENT_CA]
    #[argh(option, arg_name = "file")]
    tls_client_ca: PathBuf,
    /// this machine's client certificate [$TLS_CERT]
    #[argh(option, arg_name = "file")]
    tls_cert: Option<PathBuf>,
    /// its key; default: in the certificate's file [$TLS_PRIVATE_KEY]
    #[argh(option, arg_name = "file")]
    tls_private_key: Option<PathBuf>,
    /// the longest pause between rounds; default: 3s [$INTERVAL]
    #[argh(option, arg_name = "duration", from_str_fn(parse_duration), default = "Duration::from_secs(3)")]
    interval: Duration,
    /// the time for the whole run; default: 30s [$TIMEOUT]
    #[argh(option, arg_name = "duration", from_str_fn(parse_duration), default = "Duration::from_secs(30)")]
    timeout: Duration,
    /// the name to ask for, which only alwaysallow heeds; default: the hostname [$NODE_NAME]
    #[argh(option, arg_name = "name", from_str_fn(parse))]
    node_name: Option<NodeName>,
    /// kubelet's own kubeconfig; default: where kOps or kubeadm keeps it [$KUBELET_KUBECONFIG]
    #[argh(option, arg_name = "file")]
    kubelet_kubeconfig: Option<PathBuf>,
    /// an environment file to write, which hands kubelet its node name [$KUBELET_ENV]
    #[argh(option, arg_name = "file")]
    kubelet_env: Option<PathBuf>,
    /// the cloud's metadata service, if not at its usual address [$METADATA_URL]
    #[argh(option, arg_name = "url", from_str_fn(parse))]
    metadata_url: Option<BaseUrl>,
    /// a TPM device or Unix socket; default: /dev/tpmrm0 [$TPM]
    #[argh(option, arg_name = "path", default = "DEFAULT_TPM.into()")]
    tpm: PathBuf,
    /// check every step against the real servers, and mint and write nothing
    #[argh(switch)]
    dry_run: bool,
}

impl Flags {
    pub fn run(self) -> Result<(), Failure> {
        match (self.dry_run, self.into_config().or_misconfigured()) {
            (false, config) => client::run(&config?),
            (true, Ok(config)) => dry_run::run(&config),
            (true, Err(failure)) => dry_run::report_configuration(failure),
        }
    }

    fn into_config(self) -> Result<Config> {
        let servers = items(&self.node_url).map(server_url).collect::<Result<Vec<_>>>().context("--node-url")?;
        ensure!(!servers.is_empty(), "--node-url (or $NODE_AUTHORIZER_URL) is required");
        ensure!(!self.timeout.is_zero() && !self.interval.is_zero(), "--timeout and --interval must be above zero");
        ensure!(self.tls_cert.is_some() || self.tls_private_key.is_none(), "--tls-private-key needs --tls-cert");
        ensure!(
            !client::is_kubelets_own(&self.kubeconfig, self.kubelet_kubeconfig.as_deref()),
            "--kubeconfig is kubelet's own kubeconfig, {}; give the bootstrap kubeconfig another path",
            self.kubeconfig.display()
        );
        let kubeconfig = std::path::absolute(&self.kubeconfig).context("--kubeconfig")?;
        if self.kubelet_env.is_some() {
            client::check_fits_environment_file(&kubeconfig)?;
        }
        Ok(Config {
            source: self.authorizer,
            name_is_explicit: self.node_name.is_some(),
            private_key: self.tls_private_key.or(self.tls_cert.clone()),
            identity: NodeSettings {
                node_name: node_name(self.node_name, self.authorizer)?,
                certificate: self.tls_cert,
                metadata_url: self.metadata_url,
                tpm: self.tpm,
            },
            servers,
            api_url: BaseUrl::parse_https(&self.kubeapi_url).context("--kubeapi-url")?,
            api_ca: self.kubeapi_ca.unwrap_or(self.tls_client_ca.clone()),
            server_ca: self.tls_client_ca,
            bootstrap_kubeconfig: kubeconfig,
            kubelet_kubeconfig: self.kubelet_kubeconfig,
            kubelet_env: self.kubelet_env,
            interval: self.interval,
            timeout: self.timeout,
        })
    }
}

fn server_url(text: &str) -> Result<BaseUrl> {
    let mut url = BaseUrl::parse_https(text)?;
    url.path = url.path.trim_end_matches("/authorize").to_owned();
    Ok(url)
}
