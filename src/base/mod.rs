//! Small pieces that every layer uses.

pub mod agenda;
pub mod aside;
pub mod env_file;
pub mod failure;
pub mod files;
pub mod glibc;
pub mod json;
pub mod lines;
pub mod logging;
pub mod random;
pub mod retry;
pub mod secret;
pub mod sync;
pub mod text;
pub mod time;

use std::hash::{DefaultHasher, Hash, Hasher};

/// A few bytes by which to tell whether a value has changed. It is no defence against a chosen value.
pub fn fingerprint(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
