//! What the cloud sources share. Retries are in [`crate::net::Call`].

mod cache;
mod instance;
mod nonce;

pub use cache::{Cached, Expiring};
pub use instance::{Instance, Tag};
pub use nonce::Nonce;

/// An environment variable; an empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
