//! The enrolled machines, in sorted arrays that can be searched by identity and by name.

use std::net::IpAddr;

use super::statement::Enrolment;
use super::text_pool::{Span, TextPool};
use crate::protocol::{IdentityKey, NodeName};

/// Call `finish` after the last `add`, and before any look-up.
#[derive(Default)]
pub struct Enrolments {
    by_identity: Vec<Entry>,
    /// Positions in `by_identity`.
    by_name: Vec<u32>,
    names: TextPool,
    addresses: Vec<IpAddr>,
}

struct Entry {
    key: IdentityKey,
    name: Span,
    addresses: Span,
    line: u32,
}

pub struct Enrolled<'a> {
    pub key: IdentityKey,
    pub name: NodeName,
    /// Empty if the line gives none.
    pub addresses: &'a [IpAddr],
}

impl Enrolments {
    pub fn add(&mut self, enrolment: Enrolment, line: u32) {
        self.by_identity.push(Entry {
            key: enrolment.identity.key(),
            name: self.names.add(enrolment.name.as_str()),
            addresses: Span::append(&mut self.addresses, enrolment.addresses),
            line,
        });
    }

    /// Sorts the arrays, and reports each line that repeats an identity or a name.
    pub fn finish(&mut self, report: &mut dyn FnMut(u32, String)) {
        self.by_identity.shrink_to_fit();
        self.names.shrink_to_fit();
        self.addresses.shrink_to_fit();
        self.by_identity.sort_unstable_by_key(|entry| (entry.key, entry.line));
        let mut by_name: Vec<u32> = (0..self.by_identity.len() as u32).collect();
        by_name.sort_unstable_by_key(|position| (self.name_at(*position), self.at(*position).line));
        self.by_name = by_name;

        for pair in self.by_identity.windows(2).filter(|pair| pair[0].key == pair[1].key) {
            report(pair[1].line, format!("duplicate identity, already on line {}", pair[0].line));
        }
        for pair in self.by_name.windows(2).filter(|pair| self.name_at(pair[0]) == self.name_at(pair[1])) {
            report(self.at(pair[1]).line, format!("duplicate name, already on line {}", self.at(pair[0]).line));
        }
    }

    pub fn count(&self) -> usize {
        self.by_identity.len()
    }

    pub fn with_key(&self, key: IdentityKey) -> Option<Enrolled<'_>> {
        let position = self.by_identity.binary_search_by_key(&key, |entry| entry.key).ok()?;
        self.view(&self.by_identity[position])
    }

    pub fn with_name(&self, name: &NodeName) -> Option<Enrolled<'_>> {
        let found = self.by_name.binary_search_by_key(&name.as_str(), |position| self.name_at(*position)).ok()?;
        self.view(self.at(self.by_name[found]))
    }

    pub fn with_address(&self, address: IpAddr) -> impl Iterator<Item = Enrolled<'_>> {
        let has_address = move |entry: &&Entry| self.addresses[entry.addresses.range()].contains(&address);
        self.by_identity.iter().filter(has_address).filter_map(|entry| self.view(entry))
    }

    fn at(&self, position: u32) -> &Entry {
        &self.by_identity[position as usize]
    }

    fn name_at(&self, position: u32) -> &str {
        self.names.get(self.at(position).name)
    }

    fn view(&self, entry: &Entry) -> Option<Enrolled<'_>> {
        let name = self.names.get(entry.name).parse().ok()?;
        Some(Enrolled { key: entry.key, name, addresses: &self.addresses[entry.addresses.range()] })
    }
}
