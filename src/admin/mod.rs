//! What a cluster's administrator runs. None of it runs on a node or inside the server.

mod calls;
pub mod certs;
mod connection;
mod exec_plugin;
pub mod grant;
pub mod install;
pub mod machines;
mod prerequisites;
pub mod uninstall;
mod workload;

pub use connection::Kubeconfig;

/// Shows one line of progress to the administrator.
pub type Say<'a> = &'a dyn Fn(&str);
