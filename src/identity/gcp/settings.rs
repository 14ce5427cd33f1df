//! The server's flags for Google Cloud.

use anyhow::{Result, ensure};

use crate::base::text::excerpt;
use crate::identity::settings::{Flag, ServerSettings};

pub const FLAGS: &[Flag] = &[PROJECT, SERVICE_ACCOUNT, NODE_NAME];

const PROJECT: Flag =
    Flag::new("--gcp-project", "id", "the nodes' Google Cloud project; default: this machine's [$GCP_PROJECT]");
const SERVICE_ACCOUNT: Flag = Flag::new(
    "--gcp-service-account",
    "email",
    "a service account that nodes may run as; repeatable; default: any [$GCP_SERVICE_ACCOUNT]",
)
.repeatable();
const NODE_NAME: Flag =
    Flag::new("--gcp-node-name", "kind", "what names a node: instance-name (the default) or hostname [$GCP_NODE_NAME]");

pub struct Settings {
    /// `None` for that of the server's own machine.
    pub project: Option<String>,
    /// An empty list allows any.
    pub service_accounts: Vec<String>,
    pub named_by: NamedBy,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NamedBy {
    InstanceName,
    Hostname,
}

impl Settings {
    pub fn read(settings: &ServerSettings) -> Result<Self> {
        for account in settings.all(&SERVICE_ACCOUNT) {
            ensure!(account.contains('@'), "--gcp-service-account takes an email address, not {account:?}");
        }
        Ok(Self {
            project: settings.text(&PROJECT).map(parse_project).transpose()?,
            service_accounts: settings.all(&SERVICE_ACCOUNT).map(str::to_owned).collect(),
            named_by: settings
                .choice(&NODE_NAME, [("instance-name", NamedBy::InstanceName), ("hostname", NamedBy::Hostname)])?,
        })
    }
}

pub fn parse_project(id: &str) -> Result<String> {
    let is_id = id.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.' | b':'))
        && id.contains(|character: char| character.is_ascii_lowercase());
    ensure!(is_id, "--gcp-project takes a project's id, not its name or number: {:?}", excerpt(id));
    Ok(id.to_owned())
}
