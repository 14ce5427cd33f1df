//! The fleet as a table and as JSON.
//!
//! Anybody who reaches the server can cause an Event, and any node can write one. So no free text of an Event is
//! shown: only values that have been parsed as a name, an identity, an address or a reason.

use std::fmt::Write;

use serde_json::{Value, json};

use super::fleet::{Row, State};
use crate::protocol::{Identity, NodeName};

pub fn table(rows: &[Row]) -> String {
    let width =
        |cell: fn(&Row) -> &str, title: &str| rows.iter().map(|row| cell(row).len()).fold(title.len(), Ord::max);
    let (name_width, machine_width) = (width(name_cell, "NAME"), width(machine_cell, "MACHINE"));
    let line =
        |name: &str, machine: &str, state: &str| format!("{name:name_width$}  {machine:machine_width$}  {state}");
    let mut lines = vec![line("NAME", "MACHINE", "STATE")];
    lines.extend(rows.iter().map(|row| line(name_cell(row), machine_cell(row), &state_cell(row))));

    let to_paste = |row: &Row| Some(format!("{}  # asked from {}", row.line.as_ref()?, row.refusal?.1));
    if rows.iter().any(|row| row.line.is_some()) {
        let advice =
            "Anybody can claim an identity. Check that a waiting machine is yours, then add its line to the file:";
        lines.push(format!("\n{advice}"));
        lines.extend(rows.iter().filter_map(to_paste));
    }
    lines.join("\n")
}

pub fn json(rows: &[Row]) -> String {
    let object = |row: &Row| {
        json!({
            "name": row.name.as_ref().map(NodeName::as_str),
            "machine": row.machine.as_ref().map(Identity::as_str),
            "state": words(row.state).0,
            "ready": row.is_ready,
            "hasLabels": row.has_labels,
            // A mistyped name is shut out too, and must not look like success.
            "shutOut": (row.state != State::UnmatchedBan).then_some(row.is_shut_out),
            "reason": row.refusal.map(|(reason, _)| reason.code()),
            "address": row.refusal.map(|(_, address)| address.to_string()),
            "line": row.line,
        })
    };
    format!("{:#}", Value::Array(rows.iter().map(object).collect()))
}

/// A state's name in JSON, and in the table.
fn words(state: State) -> (&'static str, &'static str) {
    match state {
        State::Joined => ("joined", "joined"),
        State::NotReady => ("not-ready", "not ready"),
        State::NeverCame => ("never-came", "never came"),
        State::TokenUnused => ("token-unused", "kubelet did not use its token"),
        State::Banned => ("banned", "banned"),
        State::UnmatchedBan => ("unmatched-ban", "its ban matches no Node and no enrolment"),
        State::ShutOut => ("shut-out", "shut out with no ban line, until `unban`"),
        State::NotInFile => ("not-in-file", "joined, not in the file"),
        State::Waiting => ("waiting", "waiting"),
        State::Refused => ("refused", "refused"),
    }
}

fn name_cell(row: &Row) -> &str {
    row.name.as_ref().map_or("-", NodeName::as_str)
}

fn machine_cell(row: &Row) -> &str {
    row.machine.as_ref().map_or("-", Identity::as_str)
}

fn state_cell(row: &Row) -> String {
    let mut text = words(row.state).1.to_owned();
    text.push_str(match row.state {
        State::Banned if row.is_shut_out => ", shut out",
        State::Banned => ", not shut out",
        State::NotInFile if row.is_ready == Some(false) => ", not ready",
        _ => "",
    });
    if row.has_labels == Some(false) {
        text.push_str("; its labels differ from the file");
    }
    if let Some((reason, address)) = row.refusal {
        let _ = write!(text, "; {} at {address}", reason.code());
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::machines::fleet::rows;
    use crate::admin::roster::Roster;
    use crate::inventory::{Machines, enrolments};
    use crate::kube::node::{Mark, Node};
    use crate::kube::records::Refused;
    use crate::kube::shut_out::ShutOutList;
    use crate::protocol::binding::Holder;
    use crate::protocol::{Identity, Reason};

    fn node(name: &str, is_ready: bool, marks: &[&str]) -> Node {
        let holder = |text: &&str| {
            let identity: Identity = text.parse().unwrap();
            Mark { holder: Holder::of(&identity), since: 0 }
        };
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
        let mut node: Node = serde_json::from_value(json!({"status": {"conditions": [ready]}})).unwrap();
        (node.name, node.is_control_plane) = (name.to_owned(), name == "master");
        node.marks.extend(marks.iter().map(holder));
        node
    }

    fn refused(machine: &str, name: &str, reason: Reason, time: &str) -> Refused {
        let (machine, name, address) = (machine.parse().unwrap(), name.parse().ok(), [192, 0, 2, 7].into());
        Refused { machine, name, address, reason, message: "\u{1b}[2J".into(), time: time.into() }
    }

    #[test]
    fn every_state_is_told_apart() {
        let file =
            "t:1 a\nt:2 b\nt:3 c\nt:4 d\nt:5 e\nt:6 f\nban t:4\nban t:7\nban t:8\nban t:9\nban z\nt:10 j\nnode b x=1";
        let nodes = vec![
            node("a", true, &["t:1"]),
            node("b", false, &[]),
            node("d", true, &["t:4"]),
            node("e", true, &["t:old"]),
            node("g", false, &["t:0", "t:7"]),
            node("h", false, &[]),
            node("master", true, &[]),
        ];
        let list = ShutOutList::of(&format!("g i ({}) k z (name)", Identity::new("t", "8").key()));
        let refusals = [
            refused("t:1", "", Reason::NotEnrolled, "1"),
            refused("t:6", "f", Reason::AddressMismatch, "2"),
            refused("t:6", "", Reason::NotEnrolled, "1"),
            refused("t:0123456789", "", Reason::NotEnrolled, "1"),
            refused("t:impostor", "a", Reason::NotEnrolled, "1"),
            refused("t:foreign", "y", Reason::ForeignMachine, "1"),
            refused("t:10", "j", Reason::TokenUnused, "1"),
        ];
        let roster = Roster::new(enrolments(file, |_| Ok(())).collect(), nodes, list);
        let rows = rows(&Machines::parse(file, |_| Ok(())).unwrap(), &roster, &refusals);
        let expected = "\
NAME  MACHINE       STATE
a     t:1           joined
a     t:impostor    waiting; not-enrolled at 192.0.2.7
b     t:2           not ready; its labels differ from the file
c     t:3           never came
d     t:4           banned, not shut out
e     t:5           never came
e     t:old         joined, not in the file
f     t:6           never came; address-mismatch at 192.0.2.7
g     t:7           banned, shut out
h     -             joined, not in the file, not ready
i     t:8           banned, shut out
j     t:10          kubelet did not use its token; token-unused at 192.0.2.7
k     -             shut out with no ban line, until `unban`
y     t:foreign     refused; foreign-machine at 192.0.2.7
z     -             its ban matches no Node and no enrolment
-     t:0123456789  waiting; not-enrolled at 192.0.2.7
-     t:9           its ban matches no Node and no enrolment

Anybody can claim an identity. Check that a waiting machine is yours, then add its line to the file:
t:0123456789 node-01234567  # asked from 192.0.2.7";
        assert_eq!(table(&rows), expected);
    }
}
