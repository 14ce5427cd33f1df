//! The server's RBAC and admission policies, and checking that they are in force.

mod installed;
mod objects;

pub use installed::{Installed, NotGranted, Right};
pub use objects::{BUILT_IN, Grant, Options, SERVICE_ACCOUNT_USER};
