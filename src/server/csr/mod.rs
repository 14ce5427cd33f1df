//! Deciding certificate signing requests: a kubelet's first client certificate, and its serving certificates.

mod client;
pub mod client_rules;
mod decision;
mod serving;
mod serving_rules;
mod turns;

pub use client::{ClientCsrs, ClientCsrsSettings};
pub use serving::{ServingCsrs, ServingCsrsSettings};
