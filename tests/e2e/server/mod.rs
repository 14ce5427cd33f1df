//! The server's decisions.

mod admission;
pub mod alone;
mod approval;
pub mod bans;
mod confinement;
mod faults_api;
mod grant;
mod harmless;
mod hostile_nodes;
mod join;
mod labels;
mod machines;
pub mod machines_from_cluster;
mod observability;
mod original;
mod readiness;
pub mod refused_list;
mod returning;
mod rotation;
mod serving;
pub mod serving_csrs;
mod sources;
mod tokens;
