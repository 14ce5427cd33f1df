//! A machine whose proof held.

use std::fmt;
use std::net::IpAddr;

use crate::protocol::{Identity, NodeName};

/// Only a source can make one, and only one of these gets a token.
#[derive(Debug)]
pub struct Machine {
    pub(super) identity: Identity,
    pub(super) name: NodeName,
    pub(super) ownership: Ownership,
    pub(super) addresses: Option<Vec<IpAddr>>,
    pub(super) role: Role,
}

/// What shows that an existing Node of the same name is this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// The name is the machine's alone.
    Name,
    /// The Node's `providerID` or, with none set, its InternalIP.
    ProviderId(String),
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Worker,
    ControlPlane,
}

/// One line of the machines file.
pub struct Enrolment {
    pub identity: Identity,
    pub name: NodeName,
}

impl Machine {
    /// A worker that is known by a key, not by where it runs.
    pub(super) fn owning_name(identity: Identity, name: NodeName) -> Self {
        Self { identity, name, ownership: Ownership::Name, addresses: None, role: Role::Worker }
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn name(&self) -> &NodeName {
        &self.name
    }

    pub fn ownership(&self) -> &Ownership {
        &self.ownership
    }

    /// `None` where the source cannot know them.
    pub fn addresses(&self) -> Option<&[IpAddr]> {
        self.addresses.as_deref()
    }

    pub fn role(&self) -> Role {
        self.role
    }
}

impl fmt::Display for Enrolment {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", self.identity, self.name)
    }
}
