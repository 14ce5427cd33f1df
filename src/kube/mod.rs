//! A small Kubernetes client, and the rights that the server needs.

mod abridged;
mod api;
pub mod cluster_info;
pub mod grant;
pub mod kubeconfig;
pub mod machines_file;
pub mod manifest;
pub mod node;
pub mod objects;
pub mod records;
pub mod refused_list;
mod repeating;
pub mod shut_out;
mod status;
mod stream;
mod streamed_calls;
pub mod token;
pub mod token_auth;
pub mod watch;
mod writes;

pub use abridged::Abridged;
pub use api::{Api, JSON, MERGE_PATCH};
pub use repeating::Persistence;
pub use status::{
    OutcomeUnknown, Rejected, accepted, is_not_found, is_refusal_by_node_restriction, is_refusal_of_banned_node,
    stored_unless_conflict,
};
pub use stream::each_entry;
pub use streamed_calls::Part;
pub use writes::{Deletion, already_has};
