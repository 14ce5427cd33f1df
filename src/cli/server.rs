use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use argh::{ArgsInfo, FromArgs};

use super::{arguments, items, parse};
use crate::base::failure::{Failure, OrFail};
use crate::base::time::parse_duration;
use crate::identity::{AwsSettings, AzureSettings, GcpSettings, ServerSettings, Source};
use crate::net::BaseUrl;
use crate::pki::HostName;
use crate::protocol::DEFAULT_CLIENT_COMMON_NAME;
use crate::server::{self, Config, Features, MAX_NAMES, ServingSource};

/// On the masters: check each machine's proof, and issue a token for its name.
#[derive(FromArgs, ArgsInfo)]
#[argh(subcommand, name = "server")]
pub struct Flags {
    /// how machines prove who they are: aws, azure, gcp, tpm, x509 or alwaysallow; repeat it or separate with commas
    /// [$AUTHORIZER]
    #[argh(option, arg_name = "source")]
    authorizer: Vec<String>,
    /// the cluster's name, as its machines are tagged [$CLUSTER_NAME]
    #[argh(option, arg_name = "name")]
    cluster_name: String,
    /// the cloud tag that holds the cluster's name; default: KubernetesCluster [$CLUSTER_TAG]
    #[argh(option, arg_name = "key", default = "\"KubernetesCluster\".into()")]
    cluster_tag: String,
    /// where to listen; default: :10443, on both IP families [$LISTEN]
    #[argh(option, arg_name = "host:port", default = "\":10443\".into()")]
    listen: String,
    /// the serving certificate; default: /certs/node-authorizer.pem [$TLS_CERT]
    #[argh(option, arg_name = "file")]
    tls_cert: Option<PathBuf>,
    /// its key; default: /certs/node-authorizer-key.pem [$TLS_PRIVATE_KEY]
    #[argh(option, arg_name = "file")]
    tls_private_key: Option<PathBuf>,
    /// a CA from which to issue the serving certificate, in place of --tls-cert [$TLS_CA_CERT]
    #[argh(option, arg_name = "file")]
    tls_ca_cert: Option<PathBuf>,
    /// that CA's key [$TLS_CA_KEY]
    #[argh(option, arg_name = "file")]
    tls_ca_key: Option<PathBuf>,
    /// a name or address for the issued certificate, beside the masters'; repeatable [$TLS_SAN]
    #[argh(option, arg_name = "name")]
    tls_san: Vec<String>,
    /// the CA of the nodes' client certificates [$TLS_CLIENT_CA]
    #[argh(option, arg_name = "file")]
    tls_client_ca: Option<PathBuf>,
    /// the common name of the shared client certificate; default: node-authorizer-client [$CLIENT_COMMON_NAME]
    #[argh(option, arg_name = "name", default = "DEFAULT_CLIENT_COMMON_NAME.into()")]
    client_common_name: String,
    /// how long a token lasts; default: 5m [$TOKEN_TTL]
    #[argh(option, arg_name = "duration", from_str_fn(parse_duration), default = "Duration::from_secs(300)")]
    token_ttl: Duration,
    /// the time for one decision; default: 15s [$AUTHORIZATION_TIMEOUT]
    #[argh(option, arg_name = "duration", from_str_fn(parse_duration), default = "Duration::from_secs(15)")]
    authorization_timeout: Duration,
    /// how long to wait for the TLS files to appear; default: 1h [$CERTIFICATE_TTL]
    #[argh(option, arg_name = "duration", from_str_fn(parse_duration), default = "Duration::from_secs(3600)")]
    certificate_ttl: Duration,
    /// a switch, as NAME or NAME=false: verify-registration, verify-ip, verify-client-cert, bind-node-name (all on),
    /// verify-iam-profile, serving-certificates (both off); repeatable [$FEATURES]
    #[argh(option, arg_name = "name")]
    feature: Vec<String>,
    /// how to reach Kubernetes; default: the pod's service account [$KUBECONFIG]
    #[argh(option, arg_name = "file")]
    kubeconfig: Option<PathBuf>,
    /// the enrolled and banned machines [$MACHINES]
    #[argh(option, arg_name = "file")]
    machines: Option<PathBuf>,
    /// the API server's URL, for nodes that follow the server; default: from kube-public/cluster-info [$KUBEAPI_URL]
    #[argh(option, arg_name = "url")]
    kubeapi_url: Option<String>,
    /// a network in which a node may have a serving certificate for an address that nothing else vouches for;
    /// repeatable [$NODE_NETWORK]
    #[argh(option, arg_name = "cidr")]
    node_network: Vec<String>,
    /// the cloud's metadata service, if not at its usual address [$METADATA_URL]
    #[argh(option, arg_name = "url", from_str_fn(parse))]
    metadata_url: Option<BaseUrl>,
    /// the nodes' AWS account; default: this machine's [$AWS_ACCOUNT]
    #[argh(option, arg_name = "id")]
    aws_account: Option<String>,
    /// the nodes' AWS region; default: this machine's [$AWS_REGION]
    #[argh(option, arg_name = "region")]
    aws_region: Option<String>,
    /// the nodes' VPC; default: this machine's [$AWS_VPC]
    #[argh(option, arg_name = "id")]
    aws_vpc: Option<String>,
    /// the region's RSA-2048 certificate, to check signed documents in place of calling STS [$AWS_IDENTITY_CERT]
    #[argh(option, arg_name = "file")]
    aws_identity_cert: Option<PathBuf>,
    /// the instance profile that verify-iam-profile requires; default: nodes.CLUSTER [$AWS_IAM_PROFILE]
    #[argh(option, arg_name = "name")]
    aws_iam_profile: Option<String>,
    /// what names a node: private-dns-name (the default) or instance-id [$AWS_NODE_NAME]
    #[argh(option, arg_name = "kind")]
    aws_node_name: Option<String>,
    /// public, usgovernment or china; default: this machine's [$AZURE_CLOUD]
    #[argh(option, arg_name = "cloud")]
    azure_cloud: Option<String>,
    /// the nodes' Azure subscription; default: this machine's [$AZURE_SUBSCRIPTION]
    #[argh(option, arg_name = "id")]
    azure_subscription: Option<String>,
    /// the nodes' resource group; default: this machine's [$AZURE_RESOURCE_GROUP]
    #[argh(option, arg_name = "name")]
    azure_resource_group: Option<String>,
    /// intermediate certificates, for masters that cannot fetch them [$AZURE_CERTS]
    #[argh(option, arg_name = "file")]
    azure_certs: Option<PathBuf>,
    /// roots to trust for attested documents, in place of the public web's [$AZURE_ROOTS]
    #[argh(option, arg_name = "file")]
    azure_roots: Option<PathBuf>,
    /// an AzureClusterIdentity with its Secret and Namespace; default: this machine's managed identity
    /// [$AZURE_IDENTITY]
    #[argh(option, arg_name = "file")]
    azure_identity: Option<PathBuf>,
    /// the cluster's namespace in Cluster API, which the identity must allow [$CLUSTER_NAMESPACE]
    #[argh(option, arg_name = "name")]
    cluster_namespace: Option<String>,
    /// the nodes' Google Cloud project; default: this machine's [$GCP_PROJECT]
    #[argh(option, arg_name = "id")]
    gcp_project: Option<String>,
    /// a service account that nodes may run as; repeatable; default: any [$GCP_SERVICE_ACCOUNT]
    #[argh(option, arg_name = "email")]
    gcp_service_account: Vec<String>,
    /// what names a node: instance-name (the default) or hostname [$GCP_NODE_NAME]
    #[argh(option, arg_name = "kind")]
    gcp_node_name: Option<String>,
}

/// The configuration that `server` would take from these variables alone. It touches no file or network.
#[allow(dead_code)]
pub fn check(variables: &BTreeMap<String, String>) -> Result<Config> {
    let words = arguments::from_variables(Flags::get_args_info().flags, variables)?;
    let flags = Flags::from_args(&["server"], &words.iter().map(String::as_str).collect::<Vec<_>>());
    flags.map_err(|exit| anyhow!(exit.output.split_whitespace().collect::<Vec<_>>().join(" ")))?.into_config()
}

impl Flags {
    pub fn run(self) -> Result<(), Failure> {
        server::run(self.into_config().or_misconfigured()?)
    }

    fn into_config(self) -> Result<Config> {
        let mut features = Features::default();
        items(&self.feature).try_for_each(|setting| features.set(setting))?;
        ensure!(
            self.tls_client_ca.is_some() || !features.verify_client_cert,
            "--tls-client-ca (or $TLS_CLIENT_CA) is required"
        );
        ensure!(self.token_ttl >= Duration::from_secs(1), "--token-ttl must be at least 1s");
        ensure!(!self.authorization_timeout.is_zero(), "--authorization-timeout must be above zero");
        ensure!(
            self.cluster_name.len() <= 253 && self.cluster_name.bytes().all(|byte| byte.is_ascii_graphic()),
            "--cluster-name must be at most 253 ASCII characters, with no spaces"
        );
        ensure!(
            self.aws_iam_profile.is_none() || features.verify_iam_profile,
            "--aws-iam-profile has no effect without --feature=verify-iam-profile"
        );
        let sources =
            items(&self.authorizer).map(str::parse).collect::<Result<Vec<&Source>>>().context("--authorizer")?;
        ensure!(!sources.is_empty(), "--authorizer (or $AUTHORIZER) is required");
        let network = |text: &str| text.parse().with_context(|| format!("--node-network {text:?} is not a CIDR"));
        Ok(Config {
            sources,
            api_url: self.kubeapi_url.as_deref().map(BaseUrl::parse_https).transpose().context("--kubeapi-url")?,
            node_networks: items(&self.node_network).map(network).collect::<Result<_>>()?,
            features,
            serving: self.serving_source()?,
            listen: self.listen,
            client_ca: self.tls_client_ca.filter(|_| features.verify_client_cert),
            kubeconfig: self.kubeconfig,
            token_ttl: self.token_ttl,
            authorization_timeout: self.authorization_timeout,
            certificate_ttl: self.certificate_ttl,
            identity: ServerSettings {
                cluster_name: self.cluster_name,
                cluster_tag: self.cluster_tag,
                client_common_name: self.client_common_name,
                metadata_url: self.metadata_url,
                has_machines_file: self.machines.is_some(),
                aws: AwsSettings {
                    account: self.aws_account,
                    region: self.aws_region,
                    vpc: self.aws_vpc,
                    identity_cert: self.aws_identity_cert,
                    verify_iam_profile: features.verify_iam_profile,
                    iam_profile: self.aws_iam_profile,
                    name_by_instance_id: is_second(
                        "--aws-node-name",
                        self.aws_node_name,
                        ["private-dns-name", "instance-id"],
                    )?,
                },
                azure: AzureSettings {
                    cloud: self.azure_cloud,
                    subscription: self.azure_subscription,
                    resource_group: self.azure_resource_group,
                    certs: self.azure_certs,
                    roots: self.azure_roots,
                    identity: self.azure_identity,
                    cluster_namespace: self.cluster_namespace,
                },
                gcp: GcpSettings {
                    project: self.gcp_project,
                    service_accounts: items(&self.gcp_service_account).map(str::to_owned).collect(),
                    name_by_hostname: is_second("--gcp-node-name", self.gcp_node_name, ["instance-name", "hostname"])?,
                },
            },
            machines: self.machines,
        })
    }

    fn serving_source(&self) -> Result<ServingSource> {
        let names =
            items(&self.tls_san).map(str::parse).collect::<Result<BTreeSet<HostName>>>().context("--tls-san")?;
        ensure!(names.len() <= MAX_NAMES, "--tls-san takes at most {MAX_NAMES} names");
        match (self.tls_ca_cert.clone(), self.tls_ca_key.clone()) {
            (Some(certificate), Some(key)) => {
                ensure!(
                    self.tls_cert.is_none() && self.tls_private_key.is_none(),
                    "give --tls-cert or --tls-ca-cert, not both"
                );
                Ok(ServingSource { certificate, key, issue_for: Some(names.into_iter().collect()) })
            }
            (None, None) if names.is_empty() => Ok(ServingSource {
                certificate: self.tls_cert.clone().unwrap_or("/certs/node-authorizer.pem".into()),
                key: self.tls_private_key.clone().unwrap_or("/certs/node-authorizer-key.pem".into()),
                issue_for: None,
            }),
            _ => bail!("issuing the serving certificate (--tls-san) needs both --tls-ca-cert and --tls-ca-key"),
        }
    }
}

fn is_second(flag: &str, value: Option<String>, [default, second]: [&str; 2]) -> Result<bool> {
    let value = value.as_deref().unwrap_or(default);
    ensure!(value == default || value == second, "{flag} takes {default} or {second}, not {value:?}");
    Ok(value == second)
}
