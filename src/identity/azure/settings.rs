//! The server's flags for Azure.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::environment::Environment;
use super::login::Origin;
use super::resource_id::Name;
use crate::base::time::parse_duration;
use crate::identity::settings::{Flag, ServerSettings};

pub const FLAGS: &[Flag] =
    &[CLOUD, SUBSCRIPTION, RESOURCE_GROUP, NODE_NAME, CERTS, ROOTS, IDENTITY, CLUSTER_NAMESPACE, CACHE_TTL];

const CLOUD: Flag =
    Flag::new("--azure-cloud", "cloud", "public, usgovernment or china; default: this machine's [$AZURE_CLOUD]");
const SUBSCRIPTION: Flag = Flag::new(
    "--azure-subscription",
    "id",
    "the nodes' Azure subscription; default: this machine's [$AZURE_SUBSCRIPTION]",
);
const RESOURCE_GROUP: Flag = Flag::new(
    "--azure-resource-group",
    "name",
    "the nodes' resource group; default: this machine's [$AZURE_RESOURCE_GROUP]",
);
const NODE_NAME: Flag = Flag::new(
    "--azure-node-name",
    "kind",
    "what names a machine outside a scale set: computer-name (the default) or vm-name [$AZURE_NODE_NAME]",
);
const CERTS: Flag =
    Flag::new("--azure-certs", "file", "intermediate certificates, for masters that cannot fetch them [$AZURE_CERTS]");
const ROOTS: Flag = Flag::new(
    "--azure-roots",
    "file",
    "roots to trust for attested documents, in place of the public web's [$AZURE_ROOTS]",
);
const IDENTITY: Flag = Flag::new(
    "--azure-identity",
    "file",
    "an AzureClusterIdentity with its Secret and Namespace; default: this machine's managed identity [$AZURE_IDENTITY]",
);
const CLUSTER_NAMESPACE: Flag = Flag::new(
    "--cluster-namespace",
    "name",
    "the cluster's namespace in Cluster API, which the identity must allow [$CLUSTER_NAMESPACE]",
);
const CACHE_TTL: Flag = Flag::new(
    "--azure-cache-ttl",
    "duration",
    "how long to reuse what Azure said of a machine that asks again; default: 20s [$AZURE_CACHE_TTL]",
);

/// Azure allows 12 reads a minute for one machine. At this pace, three replicas make nine.
const DEFAULT_CACHE_TTL: Duration = Duration::from_secs(20);

/// A cloud, subscription or group that is `None` is that of the server's own machine.
pub struct Settings {
    pub cloud: Option<&'static Environment>,
    pub subscription: Option<Name>,
    pub group: Option<Name>,
    pub named_by: NamedBy,
    pub certs: Option<PathBuf>,
    pub roots: Option<PathBuf>,
    pub origin: Origin,
    pub cache_ttl: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NamedBy {
    ComputerName,
    VmName,
}

impl Settings {
    pub fn read(settings: &ServerSettings) -> Result<Self> {
        let origin = match (settings.path(&IDENTITY), settings.text(&CLUSTER_NAMESPACE)) {
            (None, None) => Origin::ThisMachine,
            (Some(path), Some(namespace)) => Origin::File { path, cluster_namespace: namespace.to_owned() },
            (Some(_), None) => bail!("--azure-identity needs --cluster-namespace, which the identity must allow"),
            (None, Some(_)) => bail!("--cluster-namespace has no effect without --azure-identity"),
        };
        let cache_ttl = settings.parsed(&CACHE_TTL, |text| parse_duration(text).map_err(anyhow::Error::msg))?;
        Ok(Self {
            cloud: settings.parsed(&CLOUD, str::parse)?,
            subscription: settings.parsed(&SUBSCRIPTION, parse_subscription)?,
            group: settings.parsed(&RESOURCE_GROUP, str::parse)?,
            named_by: settings
                .choice(&NODE_NAME, [("computer-name", NamedBy::ComputerName), ("vm-name", NamedBy::VmName)])?,
            certs: settings.path(&CERTS),
            roots: settings.path(&ROOTS),
            origin,
            cache_ttl: cache_ttl.unwrap_or(DEFAULT_CACHE_TTL),
        })
    }
}

fn parse_subscription(text: &str) -> Result<Name> {
    let is_id = text.len() == 36 && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    ensure!(is_id, "it takes the subscription's id, a GUID, not {text:?}");
    text.parse()
}
