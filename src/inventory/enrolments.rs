//! The enrolled machines, by identity and by name.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Result, bail};

use super::statement::Enrolment;
use crate::protocol::{IdentityKey, NodeName};

#[derive(Default)]
pub struct Enrolments {
    by_identity: BTreeMap<IdentityKey, Entry>,
    by_name: BTreeMap<NodeName, IdentityKey>,
}

struct Entry {
    name: NodeName,
    addresses: Box<[IpAddr]>,
    line: u32,
}

pub struct Enrolled<'a> {
    pub key: IdentityKey,
    pub name: NodeName,
    /// Empty if the line gives none.
    pub addresses: &'a [IpAddr],
}

impl Enrolments {
    pub fn add(&mut self, Enrolment { identity, name, addresses }: Enrolment, line: u32) -> Result<()> {
        let key = identity.key();
        if let Some(earlier) = self.by_identity.get(&key) {
            bail!("duplicate identity, already on line {}", earlier.line);
        }
        if let Some(earlier) = self.by_name.get(&name).and_then(|key| self.by_identity.get(key)) {
            bail!("duplicate name, already on line {}", earlier.line);
        }
        self.by_name.insert(name.clone(), key);
        self.by_identity.insert(key, Entry { name, addresses: addresses.into(), line });
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.by_identity.len()
    }

    pub fn with_key(&self, key: IdentityKey) -> Option<Enrolled<'_>> {
        self.by_identity.get(&key).map(|entry| Enrolled { key, name: entry.name.clone(), addresses: &entry.addresses })
    }

    pub fn with_name(&self, name: &NodeName) -> Option<Enrolled<'_>> {
        self.with_key(*self.by_name.get(name)?)
    }

    pub fn names_with_address(&self, address: IpAddr) -> impl Iterator<Item = NodeName> {
        self.by_identity.values().filter(move |entry| entry.addresses.contains(&address)).map(|it| it.name.clone())
    }
}
