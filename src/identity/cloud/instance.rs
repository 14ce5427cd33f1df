//! The checks that are the same on every cloud.

use std::net::IpAddr;

use crate::identity::{Machine, Ownership, ProviderId, Role};
use crate::protocol::Identity;
use crate::protocol::{Reason, Refusal};

/// What a cloud's API says of a machine whose proof held.
#[derive(Clone, Debug)]
pub struct Instance {
    pub identity: Identity,
    /// Empty while the cloud has not assigned it.
    pub name: String,
    pub provider_id: ProviderId,
    /// The cloud's word for it, in any case: only `running` passes.
    pub state: String,
    pub addresses: Vec<IpAddr>,
    pub tags: Vec<(String, String)>,
}

/// The tags by which a cloud's tools mark machines. Any one tag of a kind is enough.
pub struct Marks {
    pub members: Vec<Tag>,
    pub masters: Vec<Tag>,
    /// A bastion has the cluster's tag too, and is the machine that strangers can reach.
    pub bastions: Vec<Tag>,
}

/// A tag to look for.
#[derive(Clone, Debug)]
pub struct Tag {
    key: String,
    value: Option<String>,
}

impl Tag {
    pub fn with_any_value(key: impl Into<String>) -> Self {
        Self { key: key.into(), value: None }
    }

    pub fn with_value(key: impl Into<String>, value: impl Into<String>) -> Self {
        Self { key: key.into(), value: Some(value.into()) }
    }
}

impl Instance {
    /// Clouds show new machines, tags and names late, so what is missing is no refusal for good.
    pub(in crate::identity) fn into_machine(self, marks: &Marks) -> Result<Machine, Refusal> {
        let Marks { members, masters, bastions } = marks;
        if self.has_any(bastions) {
            return Err(Reason::ForeignMachine.because("the instance is a bastion by its role tag").of(&self.identity));
        }
        let not_yet = |detail: String| Err(Reason::NotInCluster.because(detail).of(&self.identity));
        if !self.state.eq_ignore_ascii_case("running") {
            return not_yet(format!("the instance is {:?}, not running", self.state));
        }
        if !self.has_any(members) {
            let wanted = members.iter().map(|tag| format!("{}={}", tag.key, tag.value.as_deref().unwrap_or("*")));
            return not_yet(format!("the instance has none of the tags {}", wanted.collect::<Vec<_>>().join(", ")));
        }
        if self.name.is_empty() || self.addresses.is_empty() {
            return not_yet("the cloud shows no name or no address for the instance yet".to_owned());
        }
        Ok(Machine {
            name: self.name.parse().map_err(|error| Reason::BadName.because(error).of(&self.identity))?,
            role: if self.has_any(masters) { Role::ControlPlane } else { Role::Worker },
            identity: self.identity,
            ownership: Ownership::ProviderId(self.provider_id),
            addresses: Some(self.addresses),
        })
    }

    fn has_any(&self, wanted: &[Tag]) -> bool {
        let has = |tag: &Tag| {
            self.tags
                .iter()
                .any(|(key, value)| *key == tag.key && tag.value.as_ref().is_none_or(|wanted| wanted == value))
        };
        wanted.iter().any(has)
    }
}
