//! Where Google's services are. Only the operator's settings decide that.

use anyhow::{Context, Result};

use crate::identity::cloud::{endpoint, variable};
use crate::net::BaseUrl;

/// As in Google's own libraries, an address, so that it does not depend on DNS.
const METADATA_HOST: &str = "169.254.169.254";
const KEYS: &str = "https://www.googleapis.com/oauth2/v3/certs";
const COMPUTE: &str = "https://compute.googleapis.com/compute/v1";

pub fn metadata(flag: Option<&BaseUrl>) -> Result<BaseUrl> {
    flag.cloned().map_or_else(|| metadata_at(variable("GCE_METADATA_HOST").as_deref()), Ok)
}

pub fn keys() -> Result<BaseUrl> {
    endpoint("GCP_KEYS_URL", KEYS)
}

pub fn compute() -> Result<BaseUrl> {
    endpoint("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", COMPUTE)
}

fn metadata_at(host: Option<&str>) -> Result<BaseUrl> {
    let host = host.unwrap_or(METADATA_HOST).trim();
    let scheme = if host.contains("://") { "" } else { "http://" };
    format!("{scheme}{host}").parse().context("$GCE_METADATA_HOST")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_metadata_host_is_googles_unless_another_is_named() {
        let url = |host| metadata_at(host).unwrap().to_string();
        assert_eq!(url(None), "http://169.254.169.254");
        assert_eq!(url(Some("[::1]:81")), "http://[::1]:81");
        assert_eq!(url(Some("http://localhost:81/")), "http://localhost:81");
    }
}
