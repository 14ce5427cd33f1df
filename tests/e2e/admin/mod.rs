//! What an administrator runs.

mod certs;
mod kubeconfigs;
