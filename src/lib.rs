//! The parts of the `node-authorizer` binary. They are public for its tests and fuzz targets only.
//!
//! Start at `cli::main`. `client` runs on a node and gets a bootstrap token from `server`, whose module comment
//! walks through one join. `identity` has the ways in which a machine proves who it is.
//!
//! "The original" in comments is the Go program that this one replaces.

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

const NAME: &str = env!("CARGO_PKG_NAME");
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
