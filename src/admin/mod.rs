//! What a cluster's administrator runs. None of it runs on a node or inside the server.

pub mod bans;
mod calls;
pub mod certs;
mod cluster_file;
mod connection;
pub mod enrol;
mod exec_plugin;
mod expiry;
pub mod grant;
pub mod install;
mod lines;
pub mod machines;
mod old_list;
mod prerequisites;
mod roster;
mod servers;
mod shut_outs;
mod stored;
mod unapplied;
pub mod uninstall;
mod workload;

pub use connection::Kubeconfig;

/// Shows one line of progress to the administrator.
pub type Say<'a> = &'a dyn Fn(&str);
