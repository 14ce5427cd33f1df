//! What the command line tells the sources.

use std::path::PathBuf;

use super::{aws, azure, gcp};
use crate::net::BaseUrl;
use crate::protocol::NodeName;

#[derive(Clone)]
pub struct NodeSettings {
    /// `--node-name`, or else the hostname.
    pub node_name: NodeName,
    pub certificate: Option<PathBuf>,
    pub metadata_url: Option<BaseUrl>,
    pub tpm: PathBuf,
    /// Where the `key` source keeps its key.
    pub state_dir: PathBuf,
}

#[derive(Default)]
pub struct ServerSettings {
    pub cluster_name: String,
    pub cluster_tag: String,
    pub client_common_name: String,
    pub metadata_url: Option<BaseUrl>,
    pub has_machines_file: bool,
    pub approves_serving_certificates: bool,
    pub aws: aws::Settings,
    pub azure: azure::Settings,
    pub gcp: gcp::Settings,
}
