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
            "shutOut": row.is_shut_out,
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
        State::Banned => ("banned", "banned"),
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
        _ if row.is_shut_out => ", shut out",
        State::Banned => ", not shut out",
        State::NotInFile if row.is_ready == Some(false) => ", not ready",
        _ => "",
    });
    if let Some((reason, address)) = row.refusal {
        let _ = write!(text, "; {} at {address}", reason.code());
    }
    text
}
