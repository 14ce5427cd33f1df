//! Following the shut-out list, and adding to it the names that our file bans. A server never removes one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use log::error;

use super::index::Index;
use super::registry::Nodes;
use crate::base::sync::{Current, repeat};
use crate::base::text::is_repetition;
use crate::base::time::Deadline;
use crate::inventory::Machines;
use crate::kube::shut_out::{self, CLUSTER_ROLES, Cause, ROLE, ShutOut, ShutOutList};
use crate::kube::watch::{Event, Watch};
use crate::kube::{Api, Part, Rejected};
use crate::protocol::Ban;
use crate::server::inventory::Inventory;
use crate::server::ops::{Metrics, audit};

/// Retired names must leave room for those that have a Node.
const MAX_BYTES_WITHOUT_A_NODE: usize = shut_out::MAX_BYTES - (64 << 10);
const RETRY_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct ShutOuts {
    api: Current<Api>,
    /// `None` while the watch does not work.
    watched: Current<Option<Arc<ShutOutList>>>,
}

/// The thread that adds.
struct Keeper {
    shut_outs: ShutOuts,
    inventory: Current<Inventory>,
    nodes: Arc<Nodes>,
    metrics: Arc<Metrics>,
    /// What our file called for last time. It remembers a banned machine's names when the cluster has lost them.
    wanted: BTreeSet<ShutOut>,
    /// Whether we have not got that onto the list. It then stays wanted, because a restore of etcd takes a ban off
    /// the list and, a moment later, out of our file.
    is_behind: bool,
    last_complaint: String,
}

impl ShutOuts {
    pub fn start(
        api: Current<Api>,
        inventory: Current<Inventory>,
        nodes: Arc<Nodes>,
        metrics: Arc<Metrics>,
    ) -> Result<Self> {
        let shut_outs = Self { api, watched: Current::default() };
        let (watcher, woken) = (shut_outs.clone(), nodes.clone());
        let mut watch = Watch::new(format!("{CLUSTER_ROLES}?fieldSelector=metadata.name%3D{ROLE}"), Part::Metadata);
        repeat("shut-out-watch", move || {
            // It is one object, so we list it every time. A watch alone can miss that etcd was restored.
            watch.start_over();
            let mut is_missing = true;
            watch.follow(&watcher.api.get(), &mut |event: Event<ShutOutList>| {
                match event {
                    Event::Present(list) => watcher.watched.set(Some(list.into())),
                    Event::Gone(_) => watcher.watched.set(Some(Arc::default())),
                    Event::Listed if is_missing => watcher.watched.set(Some(Arc::default())),
                    Event::Failed => watcher.watched.set(None),
                    Event::Listing | Event::Listed => return,
                }
                is_missing = false;
                woken.bans_alarm.ring();
            });
        })?;
        let (wanted, is_behind, last_complaint) = Default::default();
        let mut keeper =
            Keeper { shut_outs: shut_outs.clone(), inventory, nodes, metrics, wanted, is_behind, last_complaint };
        repeat("shut-out", move || keeper.wait_and_add()).map(|()| shut_outs)
    }

    pub fn list(&self, deadline: Deadline) -> Result<Arc<ShutOutList>> {
        if let Some(list) = &*self.watched.get() {
            return Ok(list.clone());
        }
        match ShutOutList::read(&self.api.get(), deadline) {
            // The last release's grant has no such list.
            Err(error) if error.is::<Rejected>() => Ok(Arc::default()),
            outcome => outcome.map(|list| list.unwrap_or_default().into()),
        }
    }
}

impl Keeper {
    fn wait_and_add(&mut self) {
        self.nodes.bans_alarm.wait();
        let (machines, watched) = (self.inventory.get().newest.clone(), self.shut_outs.watched.get());
        let (mut list, index) = (watched.as_deref().cloned().unwrap_or_default(), self.nodes.index());
        let mut wanted = called_for(&machines, &index, &mut self.wanted.iter().chain(list.entries()));
        if std::mem::replace(&mut self.is_behind, true) {
            wanted.append(&mut self.wanted);
        }
        self.metrics.bans.set(machines.bans().count() as u64);
        self.metrics.shut_outs.set(list.names().len() as u64);
        self.metrics.missing_shut_outs.set(wanted.difference(list.entries()).count() as u64);
        self.wanted = wanted;
        // Until the Nodes are known, we cannot tell a master from a worker. Each watch rings when it works again.
        if watched.is_none() || !index.is_current {
            return;
        }
        let (added, mut complaints) = add_missing(&self.wanted, &index, &mut list);
        drop(index);
        match self.store(&list, &added, &machines) {
            Ok(is_stored) => self.is_behind = !is_stored,
            Err(error) => complaints.push(format!("{error:#}")),
        }
        if self.is_behind {
            self.nodes.bans_alarm.ring_within(RETRY_AFTER);
        } else {
            // `unban` waits for this, because from now on we add only what this file bans.
            self.metrics.machines_file.set(Some(machines.digest()));
        }
        let complaint = complaints.join("; ");
        if !complaint.is_empty() && !is_repetition(&self.last_complaint, &complaint) {
            error!("{complaint}");
        }
        self.last_complaint = complaint;
    }

    /// Returns false if somebody else was first.
    fn store(&self, list: &ShutOutList, added: &[&ShutOut], machines: &Machines) -> Result<bool> {
        let store = || list.store(&self.shut_outs.api.get(), Deadline::for_one_call());
        if !added.is_empty() && !store().context("cannot add to the shut-out list, and will keep trying")? {
            return Ok(false);
        }
        for ShutOut { name, cause } in added {
            let identities = machines.bans().filter_map(|ban| if let Ban::Machine(it) = ban { Some(it) } else { None });
            let machine =
                identities.take_while(|_| *cause != Cause::Name).find(|it| *cause == Cause::Machine(it.key()));
            let (machine, name) = (machine.as_ref(), Some(name.as_str()));
            audit::Line { event: "shut-out", machine, name, outcome: "shut-out", ..Default::default() }.write();
        }
        Ok(true)
    }
}

/// `earlier` are entries that tell of more names that a machine has held.
fn called_for(machines: &Machines, index: &Index, earlier: &mut dyn Iterator<Item = &ShutOut>) -> BTreeSet<ShutOut> {
    let earlier: Vec<_> = earlier.filter_map(|entry| Some((&entry.name, entry.cause.machine()?))).collect();
    let enrolled_as = |key| machines.enrolled_by_key(key).map(|enrolled| enrolled.name);
    shut_out::called_for(&mut machines.bans(), &enrolled_as, &mut index.holders().chain(earlier))
}

/// Returns what it added, and why it left any out.
fn add_missing<'a>(
    wanted: &'a BTreeSet<ShutOut>,
    index: &Index,
    list: &mut ShutOutList,
) -> (Vec<&'a ShutOut>, Vec<String>) {
    let (mut added, mut complaints, mut without_room) = (Vec::new(), Vec::new(), 0);
    for entry in wanted {
        if index.is_master(&entry.name) {
            complaints.push(format!("a ban does not shut {} out, because it is a master", entry.name));
        } else if !list.entries().contains(entry) {
            let may_have_room = index.has(&entry.name) || list.size_in_bytes() < MAX_BYTES_WITHOUT_A_NODE;
            if may_have_room && list.add(entry.clone()).is_ok() { added.push(entry) } else { without_room += 1 }
        }
    }
    let remedy = "unban the machines whose certificates have expired";
    complaints
        .extend((without_room > 0).then(|| format!("the shut-out list has no room for {without_room} bans; {remedy}")));
    (added, complaints)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kube::node::Mark;
    use crate::protocol::binding::Holder;

    /// In a cluster with a master, a worker that `aws:i-1` holds, and a name whose machine has not registered.
    fn added_for(file: &str, listed: &str) -> (Vec<String>, String) {
        let (mut index, name) = (Index::default(), |text: &str| text.parse().unwrap());
        let master = json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}});
        index.update(&name("master"), &serde_json::from_value(master).unwrap());
        index.update(&name("worker"), &Default::default());
        for (node, machine) in [("worker", "aws:i-1"), ("early", "aws:i-2")] {
            index.admit(&name(node), Mark { holder: Holder::of(&machine.parse().unwrap()), since: 1 }, None);
        }
        let wanted = called_for(&Inventory::of(file).newest, &index, &mut std::iter::empty());
        let (added, complaints) = add_missing(&wanted, &index, &mut ShutOutList::of(listed));
        (added.iter().map(|entry| entry.name.to_string()).collect(), complaints.concat())
    }

    #[test]
    fn a_ban_adds_every_name_that_its_machine_can_hold_but_a_masters() {
        for (file, listed, expected, hits_a_master) in [
            ("ban worker", "", "worker", false),
            ("ban worker", "worker (name)", "", false),
            ("ban aws:i-2\nban aws:i-3", "", "early", false),
            ("aws:i-1 renamed\nban aws:i-1", "", "renamed worker", false),
            ("ban master", "", "", true),
            ("aws:i-3 master\nban aws:i-3", "", "", true),
        ] {
            let (added, complaint) = added_for(file, listed);
            assert_eq!(
                (added.join(" ").as_str(), complaint.contains("is a master")),
                (expected, hits_a_master),
                "{file}"
            );
        }
    }

    #[test]
    fn retired_names_cannot_crowd_out_a_node() {
        let file: String = (0..20_000).map(|number| format!("ban retired-{number:05}\n")).collect();
        let (added, complaint) = added_for(&(file + "ban worker"), "");
        assert!(
            added.len() > 9000 && added.last().unwrap() == "worker" && complaint.contains("no room"),
            "{complaint}"
        );
    }
}
