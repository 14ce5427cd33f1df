//! Which live tokens this replica has issued, and which of them can go. Nothing here does I/O.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use crate::protocol::{IdentityKey, NodeName, TokenId};

pub const MAX_PER_MACHINE: usize = 3;

/// How long kubelet may still need a token: to send its CSR, or to fetch the certificate after its watch broke.
pub const GRACE: Duration = Duration::from_secs(30);

/// For each name, oldest first.
#[derive(Default)]
pub struct Ledger(HashMap<NodeName, Vec<Issued>>);

#[derive(Clone, Copy)]
pub struct Issued {
    pub id: TokenId,
    pub machine: IdentityKey,
    pub at: SystemTime,
    pub progress: Progress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    Unused,
    HasCsr,
    /// A CSR of its machine has been approved, with this token or another.
    Approved,
}

impl Ledger {
    pub fn add(&mut self, name: &NodeName, token: Issued) {
        self.0.entry(name.clone()).or_insert_with(|| Vec::with_capacity(1)).push(token);
    }

    /// Takes out the machine's oldest tokens, until `keep` are left.
    pub fn trim(&mut self, name: &NodeName, machine: IdentityKey, keep: usize) -> Vec<Issued> {
        let held = self.0.get(name).into_iter().flatten().filter(|token| token.machine == machine).count();
        let mut surplus = held.saturating_sub(keep);
        self.take(name, &mut |token| {
            token.machine == machine && surplus.checked_sub(1).map(|left| surplus = left).is_some()
        })
    }

    /// Returns how far the token had come before, or `None` if it is not ours.
    pub fn note_csr(&mut self, name: &NodeName, id: TokenId) -> Option<Progress> {
        let token = self.0.get_mut(name)?.iter_mut().find(|token| token.id == id)?;
        let before = token.progress;
        token.progress = before.max(Progress::HasCsr);
        Some(before)
    }

    /// Marks the tokens that a CSR from `asked_at` has made needless, and returns them. A much later token is
    /// for a new join, which an old CSR must not cut short.
    pub fn note_approval(&mut self, name: &NodeName, machine: IdentityKey, asked_at: SystemTime) -> Vec<TokenId> {
        let tokens = self.0.get_mut(name).into_iter().flatten();
        let needless = tokens.filter(|token| token.machine == machine && token.at <= asked_at + GRACE);
        needless
            .map(|token| {
                token.progress = Progress::Approved;
                token.id
            })
            .collect()
    }

    pub fn take(&mut self, name: &NodeName, condition: &mut dyn FnMut(&Issued) -> bool) -> Vec<Issued> {
        let Some(tokens) = self.0.get_mut(name) else { return Vec::new() };
        let taken = tokens.extract_if(.., |token| condition(token)).collect();
        if tokens.is_empty() {
            self.0.remove(name);
        }
        taken
    }

    /// The tokens that a kubelet may still need: each name's newest, if it is fresh and unused, or has a CSR that is
    /// not approved yet.
    pub fn about_to_be_used(&self, now: SystemTime) -> Vec<TokenId> {
        let newest = self.0.values().filter_map(|tokens| tokens.last());
        let is_needed = |token: &&Issued| match token.progress {
            Progress::Unused => now < token.at + GRACE,
            Progress::HasCsr => true,
            Progress::Approved => false,
        };
        newest.filter(is_needed).map(|token| token.id).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Identity;

    fn machine(number: u8) -> IdentityKey {
        Identity::new("aws", &number.to_string()).key()
    }

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    fn id(second: u64) -> TokenId {
        TokenId::parse(&format!("{second:06}")).unwrap()
    }

    /// Each token is a machine, and the second at which it was issued, which is also its id.
    fn ledger(tokens: &[(u8, u64)]) -> (Ledger, NodeName) {
        let (mut ledger, name) = (Ledger::default(), "a".parse().unwrap());
        for &(holder, second) in tokens {
            ledger.add(
                &name,
                Issued { id: id(second), machine: machine(holder), at: at(second), progress: Progress::Unused },
            );
        }
        (ledger, name)
    }

    #[test]
    fn trimming_takes_the_oldest_of_that_machine_only() {
        let (mut ledger, name) = ledger(&[(2, 1), (1, 2), (1, 3), (1, 4), (1, 5)]);
        let ids = |taken: Vec<Issued>| taken.iter().map(|token| token.id).collect::<Vec<_>>();
        assert_eq!(ids(ledger.trim(&name, machine(1), 2)), [id(2), id(3)]);
        assert_eq!(ids(ledger.trim(&name, machine(1), 2)), []);
        assert_eq!(ids(ledger.take(&name, &mut |_| true)), [id(1), id(4), id(5)]);
        assert!(ledger.0.is_empty());
    }

    #[test]
    fn an_old_csr_leaves_the_token_of_a_new_join_alone() {
        let (mut ledger, name) = ledger(&[(1, 1), (2, 2), (1, 20), (1, 100)]);
        assert_eq!(ledger.note_approval(&name, machine(1), at(5)), [id(1), id(20)]);
        let before = [1, 100, 100, 7].map(|second| ledger.note_csr(&name, id(second)));
        assert_eq!(before, [Some(Progress::Approved), Some(Progress::Unused), Some(Progress::HasCsr), None]);
    }

    #[test]
    fn a_stop_spares_only_what_a_kubelet_still_needs() {
        let (mut ledger, name) = ledger(&[(1, 1), (1, 2)]);
        assert_eq!((ledger.about_to_be_used(at(10)), ledger.about_to_be_used(at(40))), (vec![id(2)], vec![]));
        ledger.note_csr(&name, id(2));
        assert_eq!(ledger.about_to_be_used(at(40)), [id(2)]);
        ledger.note_approval(&name, machine(1), at(3));
        assert_eq!(ledger.about_to_be_used(at(10)), []);
    }
}
