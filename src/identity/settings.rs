//! What the command line tells the sources.

use std::path::PathBuf;

use crate::net::BaseUrl;
use crate::protocol::NodeName;

#[derive(Clone)]
pub struct NodeSettings {
    /// `--node-name`, or else the hostname.
    pub node_name: NodeName,
    pub certificate: Option<PathBuf>,
    pub metadata_url: Option<BaseUrl>,
    pub tpm: PathBuf,
}

#[derive(Default)]
pub struct ServerSettings {
    pub cluster_name: String,
    pub cluster_tag: String,
    pub client_common_name: String,
    pub metadata_url: Option<BaseUrl>,
    pub has_machines_file: bool,
    pub aws: AwsSettings,
    pub azure: AzureSettings,
    pub gcp: GcpSettings,
}

#[derive(Default)]
pub struct AwsSettings {
    pub account: Option<String>,
    pub region: Option<String>,
    pub vpc: Option<String>,
    pub identity_cert: Option<PathBuf>,
    pub verify_iam_profile: bool,
    pub iam_profile: Option<String>,
    pub name_by_instance_id: bool,
}

#[derive(Default)]
pub struct AzureSettings {
    pub cloud: Option<String>,
    pub subscription: Option<String>,
    pub resource_group: Option<String>,
    pub certs: Option<PathBuf>,
    pub roots: Option<PathBuf>,
    pub identity: Option<PathBuf>,
    pub cluster_namespace: Option<String>,
}

#[derive(Default)]
pub struct GcpSettings {
    pub project: Option<String>,
    pub service_accounts: Vec<String>,
    pub name_by_hostname: bool,
}
