//! The server's decisions.

mod admission;
pub mod alone;
mod approval;
mod bans;
mod confinement;
mod faults_api;
mod grant;
mod harmless;
mod hostile_nodes;
mod join;
mod labels;
mod machines;
mod observability;
mod original;
mod returning;
mod rotation;
mod serving;
pub mod serving_csrs;
mod sources;
mod tokens;
