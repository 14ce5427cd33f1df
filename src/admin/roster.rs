//! Which machine holds which node name, and therefore which nodes a ban affects. `ban`, `unban`, `install` and
//! `machines` all use this.
//!
//! There are three sources: the enrolments in the machines file, the shut-out list, and the marks on Nodes. A mark is
//! the server's record, on a Node, of a machine that it has admitted under that name.

use std::collections::BTreeSet;

use anyhow::Result;

use super::old_list;
use crate::identity::check_identity;
use crate::inventory::{Enrolment, enrolments};
use crate::kube::node::Node;
use crate::kube::objects::NODES;
use crate::kube::shut_out::{self, ShutOut, ShutOutList};
use crate::kube::{Api, Part};
use crate::protocol::binding::Holder;
use crate::protocol::{Ban, Identity, IdentityKey, NodeName};

pub struct Roster {
    pub enrolments: Vec<Enrolment>,
    pub nodes: Vec<Node>,
    pub list: ShutOutList,
    /// Pairs of a node name and a machine that may have a certificate for that name, from all three sources.
    holdings: Vec<(NodeName, IdentityKey)>,
}

impl Roster {
    /// Uses the valid lines of `machines` and ignores the others, because an error in the file must not prevent a ban.
    /// `of_nodes` says how much of each Node to fetch.
    pub fn read(api: &Api, machines: &str, of_nodes: Part) -> Result<Self> {
        let mut nodes = Vec::new();
        api.list(NODES, of_nodes, &mut |node| nodes.push(node))?;
        Ok(Self::new(enrolments(machines, check_identity).collect(), nodes, old_list::merged_with_todays(api)?))
    }

    pub fn new(enrolments: Vec<Enrolment>, nodes: Vec<Node>, list: ShutOutList) -> Self {
        let mut holdings: Vec<_> = enrolments.iter().map(|line| (line.name.clone(), line.identity.key())).collect();
        for node in &nodes {
            holdings.extend(node.marks.iter().filter_map(|mark| Some((node.name.parse().ok()?, mark.holder.key))));
        }
        holdings.extend(list.entries().iter().filter_map(|entry| Some((entry.name.clone(), entry.cause.machine()?))));
        Self { enrolments, nodes, list, holdings }
    }

    pub fn node(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name == name.as_str())
    }

    pub fn is_master(&self, name: &NodeName) -> bool {
        self.node(name).is_some_and(|node| node.is_control_plane)
    }

    pub fn names_of(&self, machine: IdentityKey) -> BTreeSet<NodeName> {
        self.holdings.iter().filter(|(_, key)| *key == machine).map(|(name, _)| name.clone()).collect()
    }

    /// The machine that was admitted last under this name, by the marks on its Node. If there are no marks, or several
    /// are equally new, this is the enrolled machine, provided that the marks do not rule it out.
    pub fn holder_of(&self, name: &NodeName) -> Option<Holder> {
        let enrolled = self.enrolments.iter().find(|line| line.name == *name).map(|line| Holder::of(&line.identity));
        let marks = self.node(name).map_or(&[][..], |node| &node.marks);
        let newest: Vec<_> = marks.iter().filter(|mark| marks.iter().all(|other| other.since <= mark.since)).collect();
        if let Some(enrolled) = enrolled
            && (newest.is_empty() || newest.iter().any(|mark| mark.holder.key == enrolled.key))
        {
            return Some(enrolled);
        }
        match newest[..] {
            [only] => Some(only.holder.clone()),
            _ => None,
        }
    }

    /// Finds the full identity for a machine's hash, in the enrolments and in the marks on Nodes. The shut-out list
    /// stores only the hash.
    pub fn identity_of(&self, machine: IdentityKey) -> Option<&Identity> {
        let enrolled = self.enrolments.iter().map(|line| &line.identity);
        let marked = self.nodes.iter().flat_map(|node| &node.marks).filter_map(|mark| mark.holder.identity.as_ref());
        enrolled.chain(marked).find(|identity| identity.key() == machine)
    }

    /// Whether the ban's name or machine is known at all. A ban that matches nothing may be mistyped.
    pub fn matches(&self, ban: &Ban) -> bool {
        match ban {
            Ban::Name(name) => self.node(name).is_some() || self.holdings.iter().any(|(held, _)| held == name),
            Ban::Machine(identity) => !self.names_of(identity.key()).is_empty(),
        }
    }

    /// The entries that the shut-out list must have because of these bans. A master is never shut out.
    pub fn called_for(&self, bans: &[Ban]) -> Vec<ShutOut> {
        let mut holdings = self.holdings.iter().map(|(name, key)| (name, *key));
        let entries = shut_out::called_for(&mut bans.iter().cloned(), &|_| None, &mut holdings);
        entries.into_iter().filter(|entry| !self.is_master(&entry.name)).collect()
    }
}
