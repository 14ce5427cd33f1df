//! Answering nodes: which request goes where, and the way from a proof to a token.

mod cluster_info;
mod events;
mod outcome;
mod probes;
mod request;
mod routes;

pub use cluster_info::ClusterInfoSource;
pub use events::RefusalEvents;
pub use outcome::Reporter;
pub use probes::Probes;
pub use request::Gate;
pub use routes::{CertificateRule, Routes};
