//! What an administrator runs.

mod certs;
mod kubeconfigs;
mod like_kubectl;
