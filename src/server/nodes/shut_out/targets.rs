//! Which names the bans reach. Nothing here does I/O.

use std::collections::{BTreeSet, HashMap};

use crate::kube::records::{ShutOut, ShutOutList};
use crate::protocol::Ban;
use crate::server::inventory::Inventory;
use crate::server::nodes::index::Index;

/// The list is one object, which the API server searches at each write by a node. So a file that bans
/// thousands of retired names adds only this many. A name that has a Node is always added.
pub const MAX_WITHOUT_A_NODE: usize = 1000;

#[derive(Default)]
pub struct Targets {
    pub wanted: BTreeSet<ShutOut>,
    /// What is or would be on the list, but is a master.
    pub masters: BTreeSet<ShutOut>,
    pub over_the_limit: usize,
    /// The bans that match no enrolment and no Node. They may be mistyped.
    pub unmatched: Vec<Ban>,
}

pub fn find(inventory: &Inventory, index: &Index, list: &ShutOutList) -> Targets {
    let mut admitted_under = HashMap::new();
    for ban in inventory.bans() {
        if let Ban::Machine(identity) = ban {
            admitted_under.insert(identity.key(), Vec::new());
        }
    }
    for (name, machine) in index.holders() {
        admitted_under.entry(machine).and_modify(|names| names.push(name.clone()));
    }

    let mut targets = Targets::default();
    let listed_bans: BTreeSet<_> = list.entries.keys().map(|entry| &entry.ban).collect();
    let mut without_a_node = list.entries.keys().filter(|entry| !index.has(&entry.name)).count();
    for ban in inventory.bans() {
        let (names, is_matched) = match &ban {
            Ban::Name(name) => (vec![name.clone()], index.has(name) || inventory.enrolled_as(name).is_some()),
            Ban::Machine(identity) => {
                let mut names = admitted_under.remove(&identity.key()).unwrap_or_default();
                let lines = inventory.versions().filter_map(|machines| machines.enrolled(identity));
                names.extend(lines.map(|enrolled| enrolled.name));
                let is_matched = !names.is_empty() || listed_bans.contains(&ban);
                (names, is_matched)
            }
        };
        for entry in names.into_iter().map(|name| ShutOut { name, ban: ban.clone() }) {
            let needs_room = !index.has(&entry.name) && !list.entries.contains_key(&entry);
            if index.is_master(&entry.name) {
                targets.masters.insert(entry);
            } else if needs_room && without_a_node >= MAX_WITHOUT_A_NODE {
                targets.over_the_limit += 1;
            } else if targets.wanted.insert(entry) {
                without_a_node += usize::from(needs_room);
            }
        }
        targets.unmatched.extend((!is_matched).then_some(ban));
    }
    targets.masters.extend(list.entries.keys().filter(|entry| index.is_master(&entry.name)).cloned());
    targets
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::protocol::binding::Holder;

    /// A worker that `aws:i-1` was admitted under, a master, and a name whose machine has not registered.
    fn index() -> Index {
        let (mut index, name) = (Index::default(), |text: &str| text.parse().unwrap());
        let master = json!({"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}});
        index.update(&name("master"), &serde_json::from_value(master).unwrap());
        index.update(&name("worker"), &Default::default());
        for (node, machine) in [("worker", "aws:i-1"), ("early", "aws:i-2")] {
            index.admit(&name(node), Holder::of(&machine.parse().unwrap()), None);
        }
        index
    }

    fn names(entries: &BTreeSet<ShutOut>) -> String {
        entries.iter().map(|entry| entry.name.as_str()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_ban_reaches_every_name_that_its_machine_can_hold() {
        for (file, wanted, masters, unmatched) in [
            ("ban worker", "worker", "", 0),
            ("ban typo", "typo", "", 1),
            ("ban aws:i-1", "worker", "", 0),
            ("ban aws:i-2", "early", "", 0),
            ("ban aws:i-3", "", "", 1),
            ("aws:i-1 renamed\nban aws:i-1", "renamed worker", "", 0),
            ("ban master", "", "master", 0),
            ("aws:i-3 master\nban aws:i-3", "", "master", 0),
        ] {
            let targets = find(&Inventory::of(file), &index(), &ShutOutList::default());
            let found = (names(&targets.wanted), names(&targets.masters), targets.unmatched.len());
            assert_eq!(found, (wanted.to_owned(), masters.to_owned(), unmatched), "{file}");
        }
    }

    #[test]
    fn one_edit_can_drop_an_enrolment_and_ban_its_machine() {
        let inventory = Inventory::of("aws:i-9 edge").then("ban aws:i-9");
        assert_eq!(names(&find(&inventory, &index(), &ShutOutList::default()).wanted), "edge");
    }

    #[test]
    fn retired_names_cannot_crowd_out_a_node() {
        let file: String = (0..1500).map(|number| format!("ban retired-{number}\n")).collect();
        let targets = find(&Inventory::of(&(file + "ban worker")), &index(), &ShutOutList::default());
        assert_eq!((targets.wanted.len(), targets.over_the_limit), (1001, 500));
        assert!(names(&targets.wanted).ends_with("worker"));
    }
}
