//! The `azure` source.

mod chain;
pub mod cloud;
mod identity;
mod lookup;
mod node;
mod proof;
mod quotas;
mod recorded;
mod rig;
