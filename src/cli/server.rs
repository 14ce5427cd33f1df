use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use argh::{
    ArgsInfo, CommandInfo, CommandInfoWithArgs, EarlyExit, FlagInfo, FlagInfoKind, FromArgs, Optionality, SubCommand,
};

use super::arguments;
use super::values::{items, parse};
use crate::base::failure::{Failure, OrFail};
use crate::base::time::parse_duration;
use crate::identity::{Flag, Naming, ProofKind, SOURCES, ServerSettings, Source};
use crate::net::BaseUrl;
use crate::pki::HostName;
use crate::protocol::DEFAULT_CLIENT_COMMON_NAME;
use crate::server::{self, Config, Features, MAX_NAMES, TlsSettings};

/// On the masters: check each machine's proof, and issue a token for its name.
#[derive(FromArgs, ArgsInfo)]
#[argh(subcommand, name = "server")]
struct CommonFlags {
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
    /// serving-certificates (off), or one that a source's flag mentions; repeatable [$FEATURES]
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
}

/// The flags above, which argh derives, and the flags that the sources declare as data.
pub struct Flags {
    common: CommonFlags,
    source_values: Vec<(&'static str, String)>,
}

fn source_flags() -> impl Iterator<Item = &'static Flag> {
    SOURCES.iter().flat_map(|source| source.flags)
}

impl SubCommand for Flags {
    const COMMAND: &'static CommandInfo = CommonFlags::COMMAND;
}

/// The variables, the manual page and the completions are all made from this.
impl ArgsInfo for Flags {
    fn get_args_info() -> CommandInfoWithArgs {
        let of_sources = source_flags().map(|flag| FlagInfo {
            kind: FlagInfoKind::Option { arg_name: flag.value_name },
            optionality: if flag.is_repeatable { Optionality::Repeating } else { Optionality::Optional },
            long: flag.name,
            description: flag.help,
            ..FlagInfo::default()
        });
        let common = CommonFlags::get_args_info();
        // argh wants the list to last for ever, and does not let us clone its entries.
        let copies = common.flags.iter().map(|flag| FlagInfo {
            kind: match flag.kind {
                FlagInfoKind::Option { arg_name } => FlagInfoKind::Option { arg_name },
                FlagInfoKind::Switch => FlagInfoKind::Switch,
            },
            optionality: match flag.optionality {
                Optionality::Required => Optionality::Required,
                Optionality::Repeating => Optionality::Repeating,
                _ => Optionality::Optional,
            },
            ..*flag
        });
        CommandInfoWithArgs { flags: copies.chain(of_sources).collect::<Vec<_>>().leak(), ..common }
    }
}

impl FromArgs for Flags {
    fn from_args(command: &[&str], words: &[&str]) -> Result<Self, EarlyExit> {
        let (mut common_words, mut source_values) = (Vec::new(), Vec::new());
        let mut words = words.iter().copied();
        while let Some(word) = words.next() {
            let Some(flag) = source_flags().find(|flag| flag.name == word) else {
                common_words.push(word);
                continue;
            };
            let value = words.next().ok_or_else(|| format!("{word} needs a value"))?.to_owned();
            if flag.is_repeatable {
                source_values.extend(items(&[value]).map(|item| (flag.name, item.to_owned())));
            } else if source_values.iter().any(|(name, _)| *name == word) {
                return Err(format!("{word} is given twice").into());
            } else {
                source_values.push((flag.name, value));
            }
        }
        match CommonFlags::from_args(command, &common_words) {
            Ok(common) => Ok(Self { common, source_values }),
            Err(help) if help.status.is_ok() => Err(EarlyExit { output: help.output + &source_help(), ..help }),
            Err(mistake) => Err(mistake),
        }
    }
}

/// A section of `--help` for each source that has flags, laid out by argh like the rest.
fn source_help() -> String {
    let sections = SOURCES.iter().filter(|source| !source.flags.is_empty()).map(|source| {
        let rows = source.flags.iter().map(|flag| CommandInfo {
            name: flag.name,
            description: flag.help,
            ..CommandInfo::default()
        });
        format!("\nOptions for {}:{}\n", source.name, argh::print_subcommands(rows.collect::<Vec<_>>().iter()))
    });
    sections.collect()
}

/// The configuration that `server` would take from these variables alone. It touches no file or network.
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
        let Self { common: flags, source_values } = self;
        let (features, source_features) = Features::parse(items(&flags.feature))?;
        ensure!(flags.token_ttl >= Duration::from_secs(1), "--token-ttl must be at least 1s");
        ensure!(!flags.authorization_timeout.is_zero(), "--authorization-timeout must be above zero");
        ensure!(
            flags.cluster_name.len() <= 253 && flags.cluster_name.bytes().all(|byte| byte.is_ascii_graphic()),
            "--cluster-name must be at most 253 ASCII characters, with no spaces"
        );
        let sources = parse_sources(&flags.authorizer)?;
        let mut tls = flags.tls_settings(&sources)?;
        let identity = ServerSettings {
            cluster_name: flags.cluster_name,
            cluster_tag: flags.cluster_tag,
            client_common_name: flags.client_common_name,
            metadata_url: flags.metadata_url,
            has_machines_file: flags.machines.is_some(),
            approves_serving_certificates: features.serving_certificates,
            values: source_values,
            features: source_features,
        };
        let proofs = sources.iter().map(|source| (source.check)(&identity)).collect::<Result<Vec<_>>>()?;
        check_features(features, &proofs)?;
        let needs_client_ca = features.verify_client_cert || proofs.iter().any(|proof| *proof != ProofKind::Fresh);
        ensure!(tls.client_ca.is_some() || !needs_client_ca, "--tls-client-ca (or $TLS_CLIENT_CA) is required");
        tls.client_ca.take_if(|_| !needs_client_ca);
        let network = |text: &str| text.parse().with_context(|| format!("--node-network {text:?} is not a CIDR"));
        Ok(Config {
            sources,
            identity,
            api_url: flags.kubeapi_url.as_deref().map(BaseUrl::parse_https).transpose().context("--kubeapi-url")?,
            node_networks: items(&flags.node_network).map(network).collect::<Result<_>>()?,
            features,
            tls,
            listen: flags.listen,
            kubeconfig: flags.kubeconfig,
            token_ttl: flags.token_ttl,
            authorization_timeout: flags.authorization_timeout,
            wait_for_tls_files: flags.certificate_ttl,
            machines: flags.machines,
        })
    }
}

impl CommonFlags {
    fn tls_settings(&self, sources: &[&Source]) -> Result<TlsSettings> {
        let names =
            items(&self.tls_san).map(str::parse).collect::<Result<BTreeSet<HostName>>>().context("--tls-san")?;
        ensure!(names.len() <= MAX_NAMES, "--tls-san takes at most {MAX_NAMES} names");
        let (certificate, key, issue_for) = match (self.tls_ca_cert.clone(), self.tls_ca_key.clone()) {
            (Some(_), _) if self.tls_cert.is_some() || self.tls_private_key.is_some() => {
                bail!("give --tls-cert or --tls-ca-cert, not both")
            }
            (Some(certificate), Some(key)) => (certificate, key, Some(names.into_iter().collect())),
            (None, None) if names.is_empty() => (
                self.tls_cert.clone().unwrap_or("/certs/node-authorizer.pem".into()),
                self.tls_private_key.clone().unwrap_or("/certs/node-authorizer-key.pem".into()),
                None,
            ),
            _ => bail!("issuing the serving certificate (--tls-san) needs both --tls-ca-cert and --tls-ca-key"),
        };
        let certificates_name_nodes = sources.iter().any(|source| source.naming == Naming::ClientCertificate);
        Ok(TlsSettings { certificate, key, issue_for, client_ca: self.tls_client_ca.clone(), certificates_name_nodes })
    }
}

fn parse_sources(values: &[String]) -> Result<Vec<&'static Source>> {
    let sources = items(values).map(str::parse).collect::<Result<Vec<&Source>>>().context("--authorizer")?;
    ensure!(!sources.is_empty(), "--authorizer (or $AUTHORIZER) is required");
    for (position, Source { name, naming, .. }) in sources.iter().enumerate() {
        ensure!(sources[..position].iter().all(|earlier| earlier.name != *name), "--authorizer lists {name} twice");
        ensure!(
            *naming != Naming::Asked || sources.len() == 1,
            "--authorizer={name} must stand alone, because it would give away the names of the other sources' machines"
        );
    }
    Ok(sources)
}

/// Refuses to turn off a check without which one of the proofs would be worthless.
fn check_features(features: Features, proofs: &[ProofKind]) -> Result<()> {
    ensure!(
        features.verify_client_cert || proofs.contains(&ProofKind::Fresh),
        "verify-client-cert=false needs a source with a fresh proof: not x509, alwaysallow or --aws-identity-cert"
    );
    ensure!(
        features.verify_ip || !proofs.contains(&ProofKind::Replayable),
        "verify-ip=false cannot be used with --aws-identity-cert, whose documents can be replayed"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Words of the form `NAME=VALUE`, over settings that are complete but for the source.
    fn check_with(settings: &str) -> Result<Config> {
        let all = format!("CLUSTER_NAME=a TLS_CLIENT_CA=/none MACHINES=/none {settings}");
        let pairs = all.split(' ').filter_map(|word| word.split_once('='));
        let mut variables = BTreeMap::new();
        variables.extend(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
        check(&variables)
    }

    #[test]
    fn wrong_settings_are_named_without_a_file_or_the_network() {
        for (settings, complaint) in [
            ("AUTHORIZER=,", "is required"),
            ("AUTHORIZER=tpm,TPM", "lists tpm twice"),
            ("AUTHORIZER=x509,alwaysallow", "alwaysallow must stand alone"),
            ("AUTHORIZER=x509,tpm MACHINES=", "needs --machines"),
            ("AUTHORIZER=x509 FEATURES=verify-client-cert=false", "fresh proof"),
            ("AUTHORIZER=tpm,x509 FEATURES=verify-client-cert=false TLS_CLIENT_CA=", "--tls-client-ca"),
            ("AUTHORIZER=tpm,aws AWS_IDENTITY_CERT=/none FEATURES=verify-ip=false", "replayed"),
            ("AUTHORIZER=aws AWS_IAM_PROFILE=a", "no effect"),
            ("AUTHORIZER=aws AWS_IAM_PROFILE=a FEATURES=verify-iam-profile,verify-iam-profile=false", "no effect"),
            ("AUTHORIZER=aws AWS_REGION=eu-west-1a", "--aws-region"),
            ("AUTHORIZER=aws FEATURES=verify-iam", "verify-iam-profile"),
            ("AUTHORIZER=azure AZURE_NODE_NAME=name", "takes computer-name or vm-name"),
            ("AUTHORIZER=azure AZURE_SUBSCRIPTION=mine", "a GUID"),
            ("AUTHORIZER=gcp GCP_SERVICE_ACCOUNT=a@b,c", "not \"c\""),
            ("AUTHORIZER=gcp GCP_PROJEKT=a", "GCP_PROJEKT"),
        ] {
            let error = check_with(settings).err().map(|error| format!("{error:#}")).unwrap_or_default();
            assert!(error.contains(complaint), "{settings}: {error}");
        }
    }

    #[test]
    fn the_client_ca_stays_while_any_source_needs_it() {
        for (sources, has_ca) in [("tpm,gcp", false), ("tpm,x509", true)] {
            let config = check_with(&format!("AUTHORIZER={sources} FEATURES=verify-client-cert=false")).unwrap();
            assert_eq!(config.tls.client_ca.is_some(), has_ca, "{sources}");
        }
    }

    #[test]
    fn every_sources_flag_is_in_the_help_and_has_a_variable() {
        let help = Flags::from_args(&["server"], &["--help"]).err().unwrap().output;
        for flag in source_flags() {
            assert!(help.contains(flag.name) && flag.help.ends_with(']'), "{}", flag.name);
        }
    }
}
