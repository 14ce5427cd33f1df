//! What an administrator runs.

mod ban;
mod certs;
mod failing_calls;
mod install;
mod kubeconfigs;
mod like_kubectl;
mod machines;
pub mod setup;
mod uninstall;
