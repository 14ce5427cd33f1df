//! The server's half: the proof says which instance, and EC2 says what it is.

use std::time::Duration;

use anyhow::{Context, Result};
use log::info;

use super::credentials::Provider;
use super::document::Signers;
use super::ec2::Ec2;
use super::ids::{Account, ProfileName, Region, VpcId};
use super::imds::Imds;
use super::policy::Policy;
use super::proof::Proof;
use super::sts::Sts;
use crate::base::retry::{AttemptError, OrRetry};
use crate::base::time::Deadline;
use crate::identity::{Authorizer, Challenge, Machine, ProofKind, Registration, ServerSettings};
use crate::inventory::Machines;
use crate::protocol::Refusal;

const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(30);
const NO_METADATA: &str = "cannot tell where this machine is, so give --aws-account, --aws-region and --aws-vpc";

pub struct Server {
    policy: Policy,
    /// With these, the signed document is the proof, and STS is never called.
    signers: Option<Signers>,
    sts: Sts,
    ec2: Ec2,
}

impl Server {
    pub fn new(settings: &ServerSettings) -> Result<Self, AttemptError> {
        let signers = settings.aws.identity_cert.as_deref().map(Signers::read).transpose();
        let signers = signers.context("--aws-identity-cert").or_stop()?;
        let policy = policy(settings)?;
        let Policy { account, region, vpc, cluster, .. } = &policy;
        let credentials = Provider::from_environment(region, settings.metadata_url.as_ref()).or_stop()?;
        info!(
            "admitting instances of account {account} in {region}, {vpc}, by {}; credentials from {}",
            if signers.is_some() { "their signed documents" } else { "STS" },
            credentials.origin()
        );
        let sts = Sts::new(region, cluster).or_stop()?;
        let ec2 = Ec2::new(region, credentials).or_stop()?;
        Ok(Self { policy, signers, sts, ec2 })
    }
}

impl Authorizer for Server {
    fn proof_kind(&self) -> ProofKind {
        if self.signers.is_some() { ProofKind::Replayable } else { ProofKind::Fresh }
    }

    fn challenge(&self, _: &[u8], _: &Machines) -> Result<Challenge, Refusal> {
        self.sts.challenge()
    }

    fn authorize(&self, registration: &Registration) -> Result<Machine, Refusal> {
        let proof = Proof::parse(registration.document)?;
        let proven = match &self.signers {
            Some(signers) => signers.verify(&proof.signed_document()?)?,
            None => self.sts.verify(proof.signed_request()?, registration)?,
        };
        let look_up = || {
            self.policy.check_origin(&proven)?;
            self.policy.admit(self.ec2.describe(&proven.instance, registration.deadline)?)
        };
        look_up().map_err(|refusal| refusal.of(&proven.instance.identity()))
    }
}

/// What the flags leave out is as on this machine.
fn policy(settings: &ServerSettings) -> Result<Policy, AttemptError> {
    let aws = &settings.aws;
    let account = flag("--aws-account", aws.account.as_deref(), Account::parse)?;
    let region = flag("--aws-region", aws.region.as_deref(), Region::parse)?;
    let vpc = flag("--aws-vpc", aws.vpc.as_deref(), VpcId::parse)?;
    let profile = aws.iam_profile.clone().unwrap_or_else(|| format!("nodes.{}", settings.cluster_name));
    let profile = flag("--aws-iam-profile", aws.verify_iam_profile.then_some(&profile), ProfileName::parse)?;

    let deadline = Deadline::after(DISCOVERY_TIMEOUT);
    let imds = || Imds::new(settings.metadata_url.as_ref()).context(NO_METADATA).or_stop();
    let (account, region) = match (account, region) {
        (Some(account), Some(region)) => (account, region),
        (account, region) => {
            let own = imds()?.document(deadline).context(NO_METADATA).or_try_again()?;
            (account.unwrap_or(own.account), region.unwrap_or(own.region))
        }
    };
    Ok(Policy {
        account,
        region,
        vpc: vpc.map_or_else(|| imds()?.vpc(deadline).context(NO_METADATA).or_try_again(), Ok)?,
        cluster: settings.cluster_name.clone(),
        cluster_tag: settings.cluster_tag.clone(),
        profile,
        name_by_instance_id: aws.name_by_instance_id,
    })
}

fn flag<T>(name: &'static str, value: Option<&str>, parse: fn(&str) -> Result<T>) -> Result<Option<T>, AttemptError> {
    value.map(parse).transpose().context(name).or_stop()
}
