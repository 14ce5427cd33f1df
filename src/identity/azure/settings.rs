//! The server's settings for Azure.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::environment::Environment;
use super::login::IdentityOrigin;
use super::resource_id::Name;

/// A cloud, subscription or group that is `None` is that of the server's own machine.
#[derive(Default)]
pub struct AzureSettings {
    pub cloud: Option<&'static Environment>,
    pub subscription: Option<Name>,
    pub group: Option<Name>,
    pub named_by: NamedBy,
    pub certs: Option<PathBuf>,
    pub roots: Option<PathBuf>,
    pub origin: IdentityOrigin,
    pub cache_ttl: Option<Duration>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum NamedBy {
    #[default]
    ComputerName,
    VmName,
}

pub fn parse_subscription(text: &str) -> Result<Name> {
    let is_id = text.len() == 36 && text.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    ensure!(is_id, "it takes the subscription's id, a GUID, not {text:?}");
    text.parse()
}
