//! What an administrator runs.

mod certs;
mod install;
mod kubeconfigs;
mod like_kubectl;
mod machines;
mod setup;
mod uninstall;
