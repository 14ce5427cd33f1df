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
pub use policy::{NamedBy, Settings};

use crate::identity::source::{Naming, ProofKind, Source, WhenCopied};

pub const SOURCE: Source = Source {
    name: ids::SOURCE_NAME,
    naming: Naming::Server,
    id_is_key_hash: false,
    is_cloud: true,
    when_copied: WhenCopied::OtherIdentity,
    check: |settings| Ok(if settings.aws.identity_cert.is_some() { ProofKind::Replayable } else { ProofKind::Fresh }),
    prover: |settings| Ok(Box::new(imds::Imds::new(settings.metadata_url.as_ref())?)),
    authorizer: |settings| Ok(Box::new(server::AwsAuthorizer::new(settings)?)),
};
