//! The `aws` source.

mod admission;
pub mod cloud;
mod cms;
mod credentials;
mod document;
mod faults;
mod load;
mod metadata;
mod moto;
mod rig;
mod sigv4;
mod sts;
