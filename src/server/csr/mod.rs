//! Deciding certificate signing requests: a kubelet's first client certificate, and its serving certificates.

mod client;
pub mod client_rules;
mod decision;
mod serving;
mod serving_rules;

pub use client::ClientCsrs;
pub use serving::ServingCsrs;
