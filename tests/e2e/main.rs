//! The real binary against real Kubernetes. Only clouds and faults are mocked. Run it with `tests/run`.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[macro_use]
mod support;

mod admission;
mod approval;
mod aws;
mod azure;
mod bad_input;
mod certs;
mod client;
mod dry_run;
mod faults_api;
mod faults_node;
mod gcp;
mod grant;
mod join;
mod kubeconfigs;
mod kubelet;
mod listener;
mod machines;
mod observability;
mod original;
mod rotation;
mod serving;
mod tpm;
