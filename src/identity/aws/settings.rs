//! The server's flags for AWS.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::ids::{Account, ProfileName, Region, VpcId};
use crate::identity::settings::{Flag, ServerSettings};

pub const VERIFY_IAM_PROFILE: &str = "verify-iam-profile";
pub const FLAGS: &[Flag] = &[ACCOUNT, REGION, VPC, IDENTITY_CERT, IAM_PROFILE, NODE_NAME];

const ACCOUNT: Flag =
    Flag::new("--aws-account", "id", "the nodes' AWS account; default: this machine's [$AWS_ACCOUNT]");
const REGION: Flag =
    Flag::new("--aws-region", "region", "the nodes' AWS region; default: this machine's [$AWS_REGION]");
const VPC: Flag = Flag::new("--aws-vpc", "id", "the nodes' VPC; default: this machine's [$AWS_VPC]");
const IDENTITY_CERT: Flag = Flag::new(
    "--aws-identity-cert",
    "file",
    "the region's RSA-2048 certificate, to check signed documents in place of calling STS [$AWS_IDENTITY_CERT]",
);
const IAM_PROFILE: Flag = Flag::new(
    "--aws-iam-profile",
    "name",
    "the instance profile that --feature=verify-iam-profile requires; default: nodes.CLUSTER [$AWS_IAM_PROFILE]",
);
const NODE_NAME: Flag = Flag::new(
    "--aws-node-name",
    "kind",
    "what names a node: private-dns-name (the default) or instance-id [$AWS_NODE_NAME]",
);

/// An account, region or VPC that is `None` is that of the server's own machine.
pub struct Settings {
    pub account: Option<Account>,
    pub region: Option<Region>,
    pub vpc: Option<VpcId>,
    pub identity_cert: Option<PathBuf>,
    /// `None` unless `verify-iam-profile` is on.
    pub profile: Option<ProfileName>,
    pub named_by: NamedBy,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NamedBy {
    PrivateDnsName,
    InstanceId,
}

impl Settings {
    pub fn read(settings: &ServerSettings) -> Result<Self> {
        let names = [("private-dns-name", NamedBy::PrivateDnsName), ("instance-id", NamedBy::InstanceId)];
        Ok(Self {
            account: settings.parsed(&ACCOUNT, Account::parse)?,
            region: settings.parsed(&REGION, Region::parse)?,
            vpc: settings.parsed(&VPC, VpcId::parse)?,
            identity_cert: settings.path(&IDENTITY_CERT),
            profile: required_profile(settings)?,
            named_by: settings.choice(&NODE_NAME, names)?,
        })
    }
}

fn required_profile(settings: &ServerSettings) -> Result<Option<ProfileName>> {
    let given = settings.text(&IAM_PROFILE);
    if !settings.features.contains(&VERIFY_IAM_PROFILE) {
        ensure!(given.is_none(), "--aws-iam-profile has no effect without --feature=verify-iam-profile");
        return Ok(None);
    }
    ProfileName::parse(given.unwrap_or(&format!("nodes.{}", settings.cluster_name))).map(Some).context(IAM_PROFILE.name)
}
