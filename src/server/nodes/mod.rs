//! What follows a Node's registration: its mark, its labels, shut-outs, and the masters' addresses.

mod index;
mod masters;
mod patch;
mod registry;
mod shut_out;

pub use masters::Masters;
pub use registry::{Nodes, NodesSettings};
pub use shut_out::{Keeper, ShutOuts};
