//! What the server's command line tells the sources.

use super::aws::AwsSettings;
use super::azure::AzureSettings;
use super::cloud::CloudSettings;
use super::gcp::GcpSettings;
use crate::net::BaseUrl;

/// The settings of all sources together. Each source is handed only the part that it needs.
#[derive(Default)]
pub struct ServerSettings {
    pub cluster_name: String,
    /// The name of the tag whose value is the cluster's name on each of the cluster's cloud machines.
    pub cluster_tag: String,
    /// The common name of the client certificate that all nodes share.
    pub client_common_name: String,
    /// Replaces the address of the cloud's metadata service.
    pub metadata_url: Option<BaseUrl>,
    pub has_machines_file: bool,
    pub approves_serving_certificates: bool,
    pub aws: AwsSettings,
    pub azure: AzureSettings,
    pub gcp: GcpSettings,
}

impl ServerSettings {
    pub(super) fn for_any_cloud(&self) -> CloudSettings<'_> {
        CloudSettings {
            cluster_name: &self.cluster_name,
            cluster_tag: &self.cluster_tag,
            metadata_url: self.metadata_url.as_ref(),
            approves_serving_certificates: self.approves_serving_certificates,
        }
    }
}
