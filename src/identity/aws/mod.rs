//! EC2 instances. `docs/aws.md` describes the exchange.

mod api;
mod batch;
mod credentials;
mod description;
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

pub use ids::{Account, ProfileName, Region, VpcId};
pub use policy::{AwsSettings, NamedBy};

pub(super) use ids::SOURCE_NAME;
pub(super) use imds::Imds;
pub(super) use server::AwsAuthorizer;
