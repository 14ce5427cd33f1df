//! A small Kubernetes client, and the rights that the server needs.

mod api;
pub mod grant;
pub mod kubeconfig;
pub mod manifest;
pub mod objects;
pub mod records;
mod status;
mod stream;
pub mod token;
pub mod token_auth;
pub mod watch;

pub use api::{Api, JSON, MERGE_PATCH};
pub use status::{Rejected, accepted, is_not_found};
