//! What follows a Node's registration: its marks, its labels, and shut-outs.

mod index;
mod patch;
mod registry;
mod shut_outs;

pub use registry::Nodes;
pub use shut_outs::ShutOuts;
