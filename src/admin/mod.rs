//! The commands that a cluster's administrator runs. None of this code runs on a node or inside the server.
//!
//! The commands work on three records. The *machines file* enrols machines under node names, and bans names and
//! machines. The *shut-out list* names the nodes whose writes an admission policy refuses. The *refused list* is where
//! the servers record the machines that have asked to join and have not joined.
//!
//! The *grant* is the set of RBAC objects and admission policies that the server needs. A *master* is a control-plane
//! node.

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
