//! EC2 instances. `docs/aws.md` describes the exchange.

mod api;
mod batch;
mod credentials;
mod document;
mod ec2;
mod ids;
mod imds;
mod node;
mod policy;
mod proof;
mod server;
pub mod sigv4;
mod sts;
mod xml;

use super::{Naming, Source};

pub const SOURCE: Source = Source {
    name: "aws",
    naming: Naming::Server,
    id_is_key_hash: false,
    verifier: |settings| Ok(Box::new(node::Node::new(settings)?)),
    authorizer: |settings| Ok(Box::new(server::Server::new(settings)?)),
};
