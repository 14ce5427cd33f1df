//! What Azure said of the machines that asked a moment ago.
//!
//! A refused machine asks again every few seconds, and Azure allows only a few reads a minute for one machine.
//! Admissions are kept as well as refusals, because the server may still turn the machine away, for example
//! while its name is in use.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::Duration;

use crate::base::sync::lock;
use crate::base::time::Deadline;
use crate::identity::machine::Machine;
use crate::protocol::{IdentityKey, Reason, Refusal};

/// Azure's rate limit lets us read fewer machines than this within the default `--azure-cache-ttl`.
const MAX_ENTRIES: usize = 1024;

type Verdict = Result<Machine, Refusal>;

pub struct Recent {
    lifetime: Duration,
    /// Oldest first.
    entries: Mutex<VecDeque<Entry>>,
}

struct Entry {
    machine: IdentityKey,
    verdict: Verdict,
    kept_until: Deadline,
}

impl Recent {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, entries: Mutex::default() }
    }

    /// The verdict on a machine whose proof has been checked. An outage is never remembered.
    pub fn get_or_ask(&self, machine: IdentityKey, ask: impl FnOnce() -> Verdict) -> Verdict {
        let mut entries = lock(&self.entries);
        entries.retain(|entry| !entry.kept_until.passed());
        if let Some(entry) = entries.iter().find(|entry| entry.machine == machine) {
            return entry.verdict.clone();
        }
        drop(entries);
        let verdict = ask();
        if !verdict.as_ref().is_err_and(|refusal| refusal.reason == Reason::Unavailable) {
            let mut entries = lock(&self.entries);
            if entries.len() == MAX_ENTRIES {
                entries.pop_front();
            }
            entries.push_back(Entry { machine, verdict: verdict.clone(), kept_until: Deadline::after(self.lifetime) });
        }
        verdict
    }
}
