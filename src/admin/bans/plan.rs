//! Which lines and shut-outs a `ban` or an `unban` is about. Nothing here does I/O.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow, bail, ensure};

use crate::admin::{Say, shut_outs};
use crate::inventory::{Enrolment, Machines};
use crate::kube::node::Node;
use crate::kube::shut_out::{Cause, ShutOut, ShutOutList};
use crate::protocol::binding::Holder;
use crate::protocol::{Ban, IdentityKey, NodeName};

pub struct Facts {
    pub nodes: Vec<Node>,
    pub list: ShutOutList,
    /// An error in the file must not stand in the way of a ban, so its valid enrolments are kept apart.
    pub machines: Result<Machines>,
    pub enrolments: Vec<Enrolment>,
}

#[derive(Default)]
pub struct Change {
    pub lines: Vec<Ban>,
    pub entries: Vec<ShutOut>,
    /// The nodes whose writes must be refused, or allowed, in the end.
    pub names: BTreeSet<NodeName>,
}

impl Change {
    fn add_line(&mut self, ban: Ban) {
        if !self.lines.contains(&ban) {
            self.lines.push(ban);
        }
    }

    fn ban_name(&mut self, name: &NodeName) {
        self.add_line(Ban::Name(name.clone()));
        self.shut_out(name, Cause::Name);
    }

    fn shut_out(&mut self, name: &NodeName, cause: Cause) {
        self.entries.push(ShutOut { name: name.clone(), cause });
        self.names.insert(name.clone());
    }
}

impl Facts {
    pub fn plan_ban(&self, targets: &[Ban], force: bool, say: Say) -> Result<Change> {
        let mut change = Change::default();
        for target in targets {
            ensure!(force || self.is_known(target), "{target} matches no Node, mark or enrolment; --force bans it");
            let machine = match target {
                Ban::Machine(identity) => Holder::of(identity),
                Ban::Name(name) => {
                    change.ban_name(name);
                    let Some(holder) = self.holder_of(name) else {
                        say(&format!("nothing shows which machine holds {name}, so this bans only the name"));
                        continue;
                    };
                    holder
                }
            };
            for name in self.names_of(machine.key) {
                let is_its_own = self.holder_of(&name).is_some_and(|holder| holder.key == machine.key);
                ensure!(
                    is_its_own || force || self.list.has(&name),
                    "banning {target} would shut out {name}, which another machine may hold now; --force accepts that"
                );
                change.shut_out(&name, Cause::Machine(machine.key));
                if is_its_own && matches!(target, Ban::Machine(_)) {
                    change.ban_name(&name);
                }
            }
            match machine.identity {
                Some(identity) => change.add_line(Ban::Machine(identity)),
                None => say(&format!("the machine of {target} gets no line, because its mark has only a hash")),
            }
        }
        if let Some(name) = change.names.iter().find(|name| self.node(name).is_some_and(|node| node.is_control_plane)) {
            bail!("{name} is a master, and a master is never shut out");
        }
        if let Err(error) = &self.machines {
            say(&format!("the servers will take no new line until you correct {error:#}"));
        }
        Ok(change)
    }

    /// A name brings its banned machine along, and a machine its names. It never frees a second machine unasked.
    pub fn plan_unban(&self, targets: &[Ban]) -> Result<Change> {
        let file = self.machines.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let mut entries = self.list.entries().clone();
        entries.extend(shut_outs::called_for(file, &self.nodes));
        let bans_behind = |name: &NodeName| -> Vec<Ban> {
            let has = |key| entries.contains(&ShutOut { name: name.clone(), cause: Cause::Machine(key) });
            file.bans().filter(|ban| matches!(ban, Ban::Machine(identity) if has(identity.key()))).collect()
        };
        let mut change = Change::default();
        for target in targets {
            let is_listed = matches!(target, Ban::Name(name) if self.list.has(name));
            let is_known = is_listed || file.bans().any(|ban| ban == *target) || self.is_known(target);
            ensure!(is_known, "{target} is not banned, and matches no Node, mark or enrolment");
            change.add_line(target.clone());
            let names = match target {
                Ban::Name(name) => [name.clone()].into(),
                Ban::Machine(identity) => self.names_of(identity.key()),
            };
            for name in names {
                let behind = bans_behind(&name);
                let is_plain = matches!(target, Ban::Name(_)) && behind.len() == 1;
                if let Some(other) = behind.iter().find(|ban| !is_plain && !targets.contains(ban)) {
                    bail!("{name} is also shut out for {other}; name each machine that you mean to let in");
                }
                let is_unnamed = |cause| matches!(cause, Cause::Machine(key) if !bans_key(targets, key));
                ensure!(
                    matches!(target, Ban::Name(_)) || !self.list.causes_of(&name).any(is_unnamed),
                    "{name} is also shut out for a machine that has no line; `unban {name}` lets both in"
                );
                behind.into_iter().chain([Ban::Name(name.clone())]).for_each(|ban| change.add_line(ban));
                change.names.insert(name);
            }
        }
        let loses_its_line = |cause| matches!(cause, Cause::Machine(key) if bans_key(&change.lines, key));
        entries.retain(|entry| change.names.contains(&entry.name) || loses_its_line(entry.cause));
        change.entries.extend(entries);
        Ok(change)
    }

    pub fn node(&self, name: &NodeName) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name == name.as_str())
    }

    fn is_known(&self, target: &Ban) -> bool {
        let is_its_line = |line: &Enrolment| match target {
            Ban::Name(name) => line.name == *name,
            Ban::Machine(identity) => line.identity == *identity,
        };
        self.enrolments.iter().any(is_its_line)
            || shut_outs::is_matched(target, &Machines::default(), &self.nodes, &self.list)
    }

    /// Every name that the machine may have a certificate for.
    fn names_of(&self, machine: IdentityKey) -> BTreeSet<NodeName> {
        let marked = self.nodes.iter().filter(|node| node.marks.iter().any(|mark| mark.holder.key == machine));
        let enrolled = self.enrolments.iter().filter(|line| line.identity.key() == machine);
        let listed = self.list.entries().iter().filter(|entry| entry.cause == Cause::Machine(machine));
        let mut names = BTreeSet::new();
        names.extend(marked.filter_map(|node| node.name.parse().ok()));
        names.extend(enrolled.map(|line| line.name.clone()).chain(listed.map(|entry| entry.name.clone())));
        names
    }

    /// The machine that was admitted last. Where the marks do not tell, it is the enrolled one.
    fn holder_of(&self, name: &NodeName) -> Option<Holder> {
        let enrolled = self.enrolments.iter().find(|line| line.name == *name).map(|line| Holder::of(&line.identity));
        let marks = self.node(name).map_or(&[][..], |node| &node.marks);
        let newest: Vec<_> = marks.iter().filter(|mark| marks.iter().all(|other| other.since <= mark.since)).collect();
        let is_newest = |holder: &Holder| newest.is_empty() || newest.iter().any(|mark| mark.holder.key == holder.key);
        enrolled.filter(is_newest).or(if let [only] = newest[..] { Some(only.holder.clone()) } else { None })
    }
}

fn bans_key(bans: &[Ban], key: IdentityKey) -> bool {
    bans.iter().any(|ban| matches!(ban, Ban::Machine(identity) if identity.key() == key))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::enrolments;
    use crate::kube::node::Mark;

    fn facts(bans: &str, list: &str) -> Facts {
        let node = |name: &str, marks: &[(&str, u64)]| {
            let mut node = Node::default();
            (node.name, node.is_control_plane) = (name.to_owned(), name == "master");
            node.marks
                .extend(marks.iter().map(|&(id, since)| Mark { holder: Holder::of(&id.parse().unwrap()), since }));
            node
        };
        let mut nodes = vec![
            node("master", &[]),
            node("reused", &[("t:old", 1), ("t:new", 2)]),
            node("undated", &[("t:x", 0), ("t:y", 0)]),
            node("hashed", &[("t:h", 1)]),
        ];
        nodes[3].marks[0].holder.identity = None;
        let text = format!("t:e edge\nt:m master\n{bans}");
        let (machines, enrolments) = (Machines::parse(&text, |_| Ok(())), enrolments(&text, |_| Ok(())).collect());
        Facts { nodes, list: ShutOutList::of(list), machines, enrolments }
    }

    fn targets(text: &str) -> Vec<Ban> {
        text.split(' ').map(|target| target.parse().unwrap()).collect()
    }

    /// The lines and the number of entries, or the error.
    fn shown(change: Result<Change>) -> String {
        let lines = |change: &Change| change.lines.iter().map(Ban::to_string).collect::<Vec<_>>().join(" ");
        change.map_or_else(|error| error.to_string(), |change| format!("{}: {}", lines(&change), change.entries.len()))
    }

    #[test]
    fn a_ban_takes_the_name_and_the_machine_that_holds_it_now() {
        for (target, force, expected) in [
            ("edge", false, "edge t:e: 2"),
            ("t:e", false, "edge t:e: 2"),
            ("reused", false, "reused t:new: 2"),
            ("undated", false, "undated: 1"),
            ("hashed", false, "hashed: 2"),
            ("t:old", false, "banning t:old would shut out reused"),
            ("t:x", false, "banning t:x would shut out undated"),
            ("t:old", true, "t:old: 1"),
            ("edge e22", false, "e22 matches no Node"),
            ("e22 t:22", true, "e22 t:22: 1"),
            ("master", true, "master is a master"),
            ("t:m", true, "master is a master"),
        ] {
            let shown = shown(facts("a broken line", "").plan_ban(&targets(target), force, &|_| ()));
            assert!(shown.starts_with(expected), "{target}: {shown}");
        }
    }

    #[test]
    fn an_unban_undoes_both_parts_and_frees_no_second_machine() {
        let lineless = crate::protocol::Identity::new("t", "y").key();
        let facts = facts(
            "ban edge\nban t:e\nban t:old\nban t:new\nban t:gone\nban t:x",
            &format!("by-hand edge undated ({lineless})"),
        );
        for (target, expected) in [
            ("edge", "edge t:e: 3"),
            ("t:e", "t:e edge: 3"),
            ("by-hand", "by-hand: 1"),
            ("t:gone", "t:gone: 0"),
            ("reused", "reused is also shut out for t:"),
            ("t:new", "reused is also shut out for t:old;"),
            ("t:new t:old", "t:new t:old reused: 2"),
            ("t:x", "undated is also shut out for a machine that has no line"),
            ("e22", "e22 is not banned"),
        ] {
            let shown = shown(facts.plan_unban(&targets(target)));
            assert!(shown.starts_with(expected), "{target}: {shown}");
        }
    }
}
