//! The real binary against real Kubernetes. Only clouds and faults are mocked. Run it with `tests/run`.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[macro_use]
mod support;

mod admin;
mod aws;
mod azure;
mod clouds;
mod faults;
mod gcp;
mod histories;
mod install;
mod kubeadm;
mod masters;
mod node;
mod server;
mod tpm;
mod upgrade;
