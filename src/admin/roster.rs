//! Who holds which node name, and so what a ban reaches. `ban`, `unban`, `install` and `machines` all ask here.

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
    /// Each name with each machine that may have a certificate for it, by an enrolment, a mark or a shut-out.
    holdings: Vec<(NodeName, IdentityKey)>,
}

impl Roster {
    /// An error in the machines file must not stand in the way of a ban, so this takes the lines that are valid.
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
        let mut names = BTreeSet::new();
        names.extend(self.holdings.iter().filter(|(_, key)| *key == machine).map(|(name, _)| name.clone()));
        names
    }

    /// The machine that was admitted last. Where the marks do not tell, it is the enrolled one.
    pub fn holder_of(&self, name: &NodeName) -> Option<Holder> {
        let enrolled = self.enrolments.iter().find(|line| line.name == *name).map(|line| Holder::of(&line.identity));
        let marks = self.node(name).map_or(&[][..], |node| &node.marks);
        let newest: Vec<_> = marks.iter().filter(|mark| marks.iter().all(|other| other.since <= mark.since)).collect();
        let is_newest = |holder: &Holder| newest.is_empty() || newest.iter().any(|mark| mark.holder.key == holder.key);
        enrolled.filter(is_newest).or(if let [only] = newest[..] { Some(only.holder.clone()) } else { None })
    }

    /// The shut-out list has only a machine's hash. An enrolment or a mark may tell which machine that is.
    pub fn identity_of(&self, machine: IdentityKey) -> Option<&Identity> {
        let enrolled = self.enrolments.iter().map(|line| &line.identity);
        let marked = self.nodes.iter().flat_map(|node| &node.marks).filter_map(|mark| mark.holder.identity.as_ref());
        enrolled.chain(marked).find(|identity| identity.key() == machine)
    }

    /// A ban that matches nothing may be mistyped.
    pub fn matches(&self, ban: &Ban) -> bool {
        match ban {
            Ban::Name(name) => self.node(name).is_some() || self.holdings.iter().any(|(held, _)| held == name),
            Ban::Machine(identity) => !self.names_of(identity.key()).is_empty(),
        }
    }

    /// The entries that these bans call for. A master is never shut out.
    pub fn called_for(&self, bans: &[Ban]) -> Vec<ShutOut> {
        let mut holdings = self.holdings.iter().map(|(name, key)| (name, *key));
        let entries = shut_out::called_for(&mut bans.iter().cloned(), &|_| None, &mut holdings);
        entries.into_iter().filter(|entry| !self.is_master(&entry.name)).collect()
    }
}
