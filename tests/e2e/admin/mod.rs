//! What an administrator runs.

mod ban;
mod certs;
mod enrol;
mod failing_calls;
mod hostile_objects;
mod install;
mod kubeconfigs;
mod like_kubectl;
mod machines;
mod node_reports;
pub mod recipes;
pub mod setup;
mod uninstall;
