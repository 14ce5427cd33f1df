//! Finding a machine among those that the servers have refused. Nothing here does I/O.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use crate::base::time::{from_unix_seconds, rfc3339};
use crate::inventory::{MachineQuery, Serial};
use crate::kube::refused_list::Refused;

/// An error message names at most this many of the machines that match.
const MAX_SHOWN_MATCHES: usize = 5;

pub struct WaitingMachines<'a> {
    all: &'a [Refused],
    by_serial: BTreeMap<Serial, Vec<&'a Refused>>,
}

impl<'a> WaitingMachines<'a> {
    pub fn new(all: &'a [Refused]) -> Self {
        let mut by_serial: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for entry in all {
            if let Some(serial) = entry.claims.serial.as_deref().and_then(Serial::new) {
                by_serial.entry(serial).or_default().push(entry);
            }
        }
        Self { all, by_serial }
    }

    /// Fails if several machines match. A machine that is already enrolled or banned counts as a match too. Otherwise a
    /// second run would take an impostor for the only machine with that serial number.
    pub fn find(&self, query: &MachineQuery) -> Result<Option<&'a Refused>> {
        let matching = match query {
            MachineQuery::Identity(identity) => self.all.iter().filter(|entry| entry.machine == *identity).collect(),
            MachineQuery::Prefix(prefix) => {
                self.all.iter().filter(|entry| entry.machine.as_str().starts_with(prefix)).collect()
            }
            MachineQuery::Serial(serial) => self.by_serial.get(serial).cloned().unwrap_or_default(),
        };
        if matching.len() > 1 {
            let shown: Vec<_> = matching.iter().take(MAX_SHOWN_MATCHES).map(|entry| describe(entry)).collect();
            bail!("{} machines match {query}: {}; give the identity of yours", matching.len(), shown.join("; "));
        }
        Ok(matching.first().copied())
    }
}

fn describe(entry: &Refused) -> String {
    let since = rfc3339(from_unix_seconds(entry.first_seen));
    format!("{}, which has asked from {} since {since}", entry.machine, entry.address)
}
