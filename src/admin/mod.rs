//! What a cluster's administrator runs. None of it runs on a node or inside the server.

pub mod certs;
mod connection;
mod exec_plugin;
pub mod grant;
pub mod machines;

use std::time::Duration;

pub use connection::Kubeconfig;

use crate::base::time::Deadline;

/// Shows one line of progress to the administrator.
pub type Say<'a> = &'a dyn Fn(&str);

/// The time for one call to the API server, with its retries.
fn call_deadline() -> Deadline {
    Deadline::after(Duration::from_secs(30))
}
