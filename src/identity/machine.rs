//! A machine whose proof held.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use ring::digest::{SHA256, digest};

use super::Source;
use crate::base::text::excerpt;
use crate::protocol::NodeName;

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

/// `source:id` in lower case, such as `aws:i-0abc`: a machine in the audit log and the machines file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity(String);

/// An identity's hash, for holding very many.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct IdentityKey([u8; 16]);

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

impl Identity {
    pub(super) fn new(source: &Source, id: &str) -> Self {
        Self(format!("{}:{}", source.name, id.to_ascii_lowercase()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn key(&self) -> IdentityKey {
        let hash = digest(&SHA256, self.0.as_bytes());
        IdentityKey(std::array::from_fn(|index| hash.as_ref()[index]))
    }
}

impl FromStr for Identity {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = || format!("{:?} is not an identity such as tpm:HASH or aws:i-0abc", excerpt(text));
        let (source, id) = text.split_once(':').with_context(invalid)?;
        let source: &Source = source.parse().ok().with_context(invalid)?;
        ensure!(
            !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte)),
            invalid()
        );
        if ["tpm", "x509"].contains(&source.name) {
            let is_hash = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
            ensure!(is_hash, "{:?} must have 64 hex digits after the colon", excerpt(text));
        }
        Ok(Self::new(source, id))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl fmt::Display for Enrolment {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} {}", self.identity, self.name)
    }
}
