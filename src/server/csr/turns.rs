//! When this replica takes a CSR, and in which order. Every replica sees every CSR, and two that decide the same
//! one waste a call. Only speed depends on these rules, because the API server accepts one decision.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::base::agenda::Rank;
use crate::base::random;
use crate::base::sync::lock;
use crate::base::time::Deadline;
use crate::server::tokens::Progress;

/// The replica that issued a token goes first. The others wait a random time, from this long to twice as long.
const HEAD_START: Duration = Duration::from_millis(600);
/// While another replica is seen to be deciding, we leave it its CSRs for up to this long.
const LONGEST_DEFERENCE: Duration = Duration::from_secs(10);

pub struct Turns {
    started: Instant,
    /// How long this replica waits before it takes the CSR of a token that it did not issue. It is random, so that
    /// one replica starts on a backlog first, and the others leave the work to it.
    own_delay: Duration,
    others_are_deciding_until: Mutex<Deadline>,
}

#[derive(Clone, Copy)]
pub struct Turn {
    pub after: Duration,
    pub rank: Rank,
    /// `None` if the token is this replica's.
    defer_until: Option<Deadline>,
}

impl Turns {
    pub fn new() -> Self {
        let others_are_deciding_until = Mutex::new(Deadline::after(Duration::ZERO));
        Self { started: Instant::now(), own_delay: head_start(), others_are_deciding_until }
    }

    /// The newest CSR goes first, so that a node which joins now does not wait behind a backlog. A token's first
    /// CSR goes before all others, so that one machine cannot hold up the rest by sending thousands.
    pub fn for_csr(&self, token: Option<Progress>, is_from_a_list: bool) -> Turn {
        let age = self.started.elapsed();
        let second = if is_from_a_list { 0 } else { age.as_secs() + 1 };
        // The highest rank goes first. Its top bit is set for a token's first CSR. Below that comes the second, and
        // the low 20 bits are random, so that replicas which work on one backlog rarely meet.
        let shuffled = second << 20 | random::number() >> 44;
        match token {
            Some(Progress::Unused) => {
                Turn { after: Duration::ZERO, rank: 1 << 63 | age.as_micros() as Rank, defer_until: None }
            }
            Some(_) => Turn { after: Duration::ZERO, rank: shuffled, defer_until: None },
            None => {
                Turn { after: self.own_delay, rank: shuffled, defer_until: Some(Deadline::after(LONGEST_DEFERENCE)) }
            }
        }
    }

    pub fn note_decision_by_another(&self) {
        *lock(&self.others_are_deciding_until) = Deadline::after(head_start() / 2);
    }

    /// How much longer to leave this CSR to the other replicas.
    pub fn deference(&self, turn: Turn) -> Duration {
        turn.defer_until.map_or(Duration::ZERO, |until| until.min(*lock(&self.others_are_deciding_until)).left())
    }
}

fn head_start() -> Duration {
    HEAD_START + Duration::from_millis(random::number() % HEAD_START.as_millis() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_node_goes_before_a_backlog() {
        let turns = Turns::new();
        let listed = turns.for_csr(None, true);
        let repeated = turns.for_csr(Some(Progress::HasCsr), false);
        let first = turns.for_csr(Some(Progress::Unused), false);
        assert!(listed.rank < repeated.rank && repeated.rank < first.rank);
        assert!(listed.after >= HEAD_START && first.after.is_zero());
    }

    #[test]
    fn only_another_replicas_token_is_left_to_it() {
        let turns = Turns::new();
        let (own, foreign) = (turns.for_csr(Some(Progress::Unused), false), turns.for_csr(None, false));
        assert!(turns.deference(foreign).is_zero());
        *lock(&turns.others_are_deciding_until) = Deadline::after(Duration::from_secs(3600));
        assert!(turns.deference(own).is_zero());
        assert!(!turns.deference(foreign).is_zero() && turns.deference(foreign) <= LONGEST_DEFERENCE);
    }
}
