//! The parts of the `node-authorizer` binary. They are public for its tests and fuzz targets only.

pub mod admin;
pub mod cli;
pub mod client;
pub mod server;

pub mod identity;
pub mod inventory;
pub mod kube;
pub mod protocol;

pub mod net;
pub mod pki;

pub mod base;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
