//! The real binary against real Kubernetes. Only clouds and faults are mocked. Run it with `tests/run`.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[macro_use]
mod support;

mod aws;
mod azure;
mod gcp;
mod join;
mod tpm;
