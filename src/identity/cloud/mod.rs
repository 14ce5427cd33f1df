//! What the cloud sources share. Retries are in [`crate::net::Call`].

mod access;
mod cache;
mod endpoints;
mod freshness;
mod instance;
mod settings;

pub use super::nonce::Nonce;
pub use access::{Denied, stop_if_denied};
pub use cache::{Cached, Expiring};
pub use endpoints::{endpoint, service, service_with_roots_from, variable};
pub use freshness::{CloudNode, check_valid};
pub use instance::{ClusterTags, Instance};
pub use settings::CloudSettings;

/// The name of the machine that `check_access` asks for. No such machine needs to exist: a cloud checks the
/// permission first, so "not found" shows that the server may read.
pub const PROBE_NAME: &str = "node-authorizer-access-check";
