//! The server's decisions.

mod admission;
mod approval;
mod bans;
mod confinement;
mod faults_api;
mod grant;
mod join;
mod labels;
mod machines;
mod observability;
mod original;
mod rotation;
mod serving;
pub mod serving_csrs;
mod sources;
mod tokens;
