//! Shutting banned nodes out. A policy makes the API server refuse every write by a node on a list, and the
//! replicas keep that list together.

mod keeper;
mod list;
mod plan;
mod targets;

pub use keeper::Keeper;
pub use list::ShutOuts;
