//! Where the cluster's machines are.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::environment::Environment;
use super::metadata::Metadata;
use super::resource_id::{Name, ResourceId};
use super::settings::Settings;
use crate::base::json::Fields;
use crate::base::retry::{AttemptError, OrRetry};
use crate::base::time::Deadline;
use crate::protocol::{Reason, Refusal};

const METADATA_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Scope {
    pub cloud: &'static Environment,
    pub subscription: Name,
    pub group: Name,
}

impl Scope {
    /// The metadata service is asked only for what the flags and the server's identity leave open.
    pub fn find(
        flags: &Settings,
        identitys_cloud: Option<&'static Environment>,
        metadata: &Metadata,
    ) -> Result<Self, AttemptError> {
        let cloud = flags.cloud.or(identitys_cloud);
        let own = if cloud.is_some() && flags.subscription.is_some() && flags.group.is_some() {
            Value::Null
        } else {
            let own = metadata.compute(Deadline::after(METADATA_TIMEOUT));
            own.context("outside Azure, give --azure-cloud, --azure-subscription and --azure-resource-group")
                .or_try_again()?
        };
        let name = |flag: &Option<Name>, path| flag.clone().map_or_else(|| own.required(path)?.parse(), Ok);
        let complete = || {
            anyhow::Ok(Self {
                cloud: cloud.map_or_else(|| own.required("azEnvironment")?.parse(), Ok)?,
                subscription: name(&flags.subscription, "subscriptionId")?,
                group: name(&flags.group, "resourceGroupName")?,
            })
        };
        complete().context("this machine's metadata").or_stop()
    }

    pub fn check_subscription(&self, theirs: &str) -> Result<(), Refusal> {
        expect("subscription", &self.subscription, theirs)
    }

    /// The id of a virtual machine that a node claims, if it is in our group. The result has our own spelling of the
    /// subscription and the group.
    pub fn confine(&self, claimed: &str) -> Result<ResourceId, Refusal> {
        let mut id: ResourceId = claimed.parse().map_err(|error| Reason::BadProof.because(error))?;
        if !id.is_vm() {
            return Err(Reason::BadProof.because(format!("{id} is not a virtual machine")));
        }
        self.check_subscription(id.subscription.as_str())?;
        expect("resource group", &self.group, id.group.as_str())?;
        (id.subscription, id.group) = (self.subscription.clone(), self.group.clone());
        Ok(id)
    }

    /// The id of a resource in our group, given the part after `providers/`.
    pub fn resource(&self, path: &str) -> Result<ResourceId> {
        format!("/subscriptions/{}/resourceGroups/{}/providers/{path}", self.subscription, self.group).parse()
    }
}

fn expect(what: &str, ours: &Name, theirs: &str) -> Result<(), Refusal> {
    let foreign = || Reason::ForeignMachine.because(format!("the machine's {what} is {theirs}, not {ours}"));
    ours.is(theirs).then_some(()).ok_or_else(foreign)
}
