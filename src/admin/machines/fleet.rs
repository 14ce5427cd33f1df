//! The state of each machine, from the file and from what the cluster shows. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use crate::admin::roster::Roster;
use crate::inventory::Machines;
use crate::kube::records::Refused;
use crate::kube::shut_out::Cause;
use crate::protocol::{Ban, Identity, NodeName, Reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Joined,
    NotReady,
    NeverCame,
    /// It got a token, and its kubelet did not use it.
    TokenUnused,
    Banned,
    /// A ban that matches nothing, and so may be mistyped.
    UnmatchedBan,
    /// On the shut-out list, although the file does not ban it.
    ShutOut,
    NotInFile,
    /// Refused only because the file does not have it.
    Waiting,
    /// Refused for another reason, and not in the file.
    Refused,
}

pub struct Row {
    pub name: Option<NodeName>,
    pub machine: Option<Identity>,
    pub state: State,
    /// `None` if it has no Node.
    pub is_ready: Option<bool>,
    /// Whether its Node has the file's labels. `None` if it has no Node.
    pub has_labels: Option<bool>,
    pub is_shut_out: bool,
    /// Why it was last refused, and where it asked from. Only a machine without a Node has this.
    pub refusal: Option<(Reason, IpAddr)>,
    /// The line that would enrol a waiting machine.
    pub line: Option<String>,
}

impl Row {
    fn new(name: Option<&NodeName>, machine: Option<&Identity>, state: State) -> Self {
        let (name, machine) = (name.cloned(), machine.cloned());
        Self { name, machine, state, is_ready: None, has_labels: None, is_shut_out: false, refusal: None, line: None }
    }
}

/// The rows come in the order of their names, and then those without a name.
pub fn rows(machines: &Machines, roster: &Roster, refusals: &[Refused]) -> Vec<Row> {
    let mut rows = named_rows(machines, roster);
    add_bans(&mut rows, machines, roster);
    add_refusals(&mut rows, machines, refusals);
    rows.sort_unstable_by(|one, other| {
        (one.name.is_none(), &one.name, &one.machine).cmp(&(other.name.is_none(), &other.name, &other.machine))
    });
    rows
}

/// A row for each Node, and one for each enrolled machine that is not its Node's.
fn named_rows(machines: &Machines, roster: &Roster) -> Vec<Row> {
    let mut absent = BTreeMap::new();
    absent.extend(roster.enrolments.iter().map(|line| (line.name.clone(), line.identity.clone())));
    let mut rows = Vec::new();
    for node in &roster.nodes {
        let Ok(name) = node.name.parse() else { continue };
        let mut holders = node.marks.iter().map(|mark| &mark.holder);
        // After a machine was replaced in the file, the Node is still the old one's until the new one has joined.
        let is_its_node = |it: &Identity| node.may_be_of(it.key());
        let enrolled = if absent.get(&name).is_some_and(is_its_node) { absent.remove(&name) } else { None };
        let banned = holders.clone().rfind(|holder| machines.bans_key(holder.key));
        let state = match &enrolled {
            _ if banned.is_some() || machines.bans_name(&name) => State::Banned,
            None if node.is_control_plane => continue,
            None => State::NotInFile,
            Some(_) if node.is_ready() => State::Joined,
            Some(_) => State::NotReady,
        };
        let machine = banned.and_then(|it| it.identity.as_ref()).or(enrolled.as_ref());
        let machine = machine.or(holders.next_back().and_then(|it| it.identity.as_ref()));
        let (row, has_labels) = (Row::new(Some(&name), machine, state), node.has_labels(&machines.labels_for(&name)));
        rows.push(Row { is_ready: Some(node.is_ready()), has_labels: Some(has_labels), ..row });
    }
    for (name, identity) in &absent {
        let state = if machines.bans_name(name) { State::Banned } else { State::NeverCame };
        rows.push(Row::new(Some(name), Some(identity), state));
    }
    rows
}

/// Adds the shut-outs and the bans that have no row yet. A shut-out remembers its machine after the Node has gone.
fn add_bans(rows: &mut Vec<Row>, machines: &Machines, roster: &Roster) {
    let state_of = |ban: &Ban| if roster.matches(ban) { State::Banned } else { State::UnmatchedBan };
    let mut banned_machines = Vec::new();
    for ban in machines.bans() {
        if let Ban::Machine(identity) = ban {
            banned_machines.push((Cause::Machine(identity.key()), identity));
        }
    }
    for name in &roster.list.names() {
        if !rows.iter().any(|row| row.name.as_ref() == Some(name)) {
            let machine_behind = |cause| banned_machines.iter().find(|it| it.0 == cause).map(|it| &it.1);
            let machine = roster.list.causes_of(name).find_map(machine_behind);
            let is_banned = machine.is_some() || machines.bans_name(name);
            let state = if is_banned { state_of(&Ban::Name(name.clone())) } else { State::ShutOut };
            rows.push(Row::new(Some(name), machine, state));
        }
    }
    for ban in machines.bans() {
        let (name, machine) = match &ban {
            Ban::Name(name) => (Some(name), None),
            Ban::Machine(identity) => (None, Some(identity)),
        };
        let is_its_row =
            |row: &Row| if name.is_some() { row.name.as_ref() == name } else { row.machine.as_ref() == machine };
        if !rows.iter().any(is_its_row) {
            rows.push(Row::new(name, machine, state_of(&ban)));
        }
    }
    for row in rows {
        row.is_shut_out = row.name.as_ref().is_some_and(|name| roster.list.has(name));
        if row.is_shut_out && !matches!(row.state, State::Banned | State::UnmatchedBan) {
            row.state = State::ShutOut;
        }
    }
}

fn add_refusals(rows: &mut Vec<Row>, machines: &Machines, refusals: &[Refused]) {
    let mut latest: BTreeMap<&Identity, &Refused> = BTreeMap::new();
    for refused in refusals {
        if latest.get(&refused.machine).is_none_or(|other| other.time <= refused.time) {
            latest.insert(&refused.machine, refused);
        }
    }
    let mut taken_names = BTreeSet::new();
    for row in rows.iter_mut() {
        taken_names.extend(row.name.clone());
        // An Event stays for an hour after its machine has joined, and then means nothing.
        let refused = row.machine.as_ref().and_then(|machine| latest.remove(machine));
        row.refusal = refused.filter(|_| row.is_ready.is_none()).map(|refused| (refused.reason, refused.address));
        if row.state == State::NeverCame && matches!(row.refusal, Some((Reason::TokenUnused, _))) {
            row.state = State::TokenUnused;
        }
    }
    for refused in latest.into_values().filter(|refused| machines.enrolled(&refused.machine).is_none()) {
        let state = match refused.reason {
            Reason::NotEnrolled => State::Waiting,
            Reason::TokenUnused => State::TokenUnused,
            _ => State::Refused,
        };
        let name = refused.name.clone().or_else(|| format!("node-{:.8}", refused.machine.id()).parse().ok());
        // A line for a name that is taken would make the file invalid, or hand over another machine's Node.
        let free_name = name.filter(|name| state == State::Waiting && taken_names.insert(name.clone()));
        rows.push(Row {
            refusal: Some((refused.reason, refused.address)),
            line: free_name.map(|name| format!("{} {name}", refused.machine)),
            ..Row::new(refused.name.as_ref(), Some(&refused.machine), state)
        });
    }
}
