//! The server's settings that mean the same on every cloud.

use crate::net::BaseUrl;

#[derive(Clone, Copy)]
pub struct CloudSettings<'a> {
    pub cluster_name: &'a str,
    /// The name of the tag whose value is the cluster's name on each of the cluster's machines.
    pub cluster_tag: &'a str,
    /// Replaces the address of the cloud's metadata service.
    pub metadata_url: Option<&'a BaseUrl>,
    pub approves_serving_certificates: bool,
}
