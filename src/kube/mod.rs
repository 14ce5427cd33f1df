//! A small Kubernetes client, and the rights that the server needs.

mod api;
pub mod grant;
pub mod kubeconfig;
pub mod manifest;
pub mod objects;
mod stream;
pub mod watch;

pub use api::{Api, JSON};
