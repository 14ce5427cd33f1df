//! How this replica changes the shut-out list. Nothing here does I/O.
//!
//! Any replica adds a name at once. Lifting is harder, because a replica that lacks a ban may just have an old
//! file. So it takes two steps: a replica proposes it, and lifts it a little later unless another has objected.
//! And a replica proposes only if it has seen the ban leave its own file, or has waited for the file to catch up.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::targets::Targets;
use crate::kube::records::ShutOut;
use crate::kube::records::ShutOutState::{self, Held, Lifting};
use crate::protocol::Ban;
use crate::server::nodes::registry::FILES_AGREE_WITHIN;

/// A replica that still has the ban sees a proposal through its watch, so it objects well within this.
const TIME_TO_OBJECT: Duration = Duration::from_secs(3);

pub type Entries = BTreeMap<ShutOut, ShutOutState>;

/// What this replica has seen of each entry. Losing it only delays a lifting.
#[derive(Default)]
pub struct Planner(BTreeMap<ShutOut, Seen>);

#[derive(Clone, Copy)]
enum Seen {
    InOurFile,
    MayProposeAt(Instant),
    /// Somebody has proposed to lift it, and this replica may do so then.
    MayLiftAt(Instant),
}

/// This replica's machines file.
pub struct OwnFile<'a> {
    pub bans: &'a BTreeSet<Ban>,
    /// False while it is changing or broken, and for a server that has none.
    pub is_settled: bool,
    pub targets: &'a Targets,
}

impl Planner {
    /// Returns the list as it should be now, and when to plan again if nothing else happens.
    pub fn plan(&mut self, listed: &Entries, file: &OwnFile, now: Instant) -> (Entries, Option<Instant>) {
        let mut planned: Entries = file.targets.wanted.iter().map(|entry| (entry.clone(), Held)).collect();
        let (mut before, mut again) = (std::mem::take(&mut self.0), None::<Instant>);
        for (entry, &state) in listed.iter().filter(|(entry, _)| !file.targets.masters.contains(entry)) {
            let seen = match (before.remove(entry), state) {
                _ if file.bans.contains(&entry.ban) => Seen::InOurFile,
                (Some(Seen::InOurFile), Held) => Seen::MayProposeAt(now),
                (Some(Seen::InOurFile), Lifting) => Seen::MayLiftAt(now + TIME_TO_OBJECT),
                (Some(Seen::MayProposeAt(time)), Lifting) => Seen::MayLiftAt(time.max(now + TIME_TO_OBJECT)),
                (Some(seen @ Seen::MayProposeAt(_)), Held) | (Some(seen @ Seen::MayLiftAt(_)), Lifting) => seen,
                // Our file has never had this ban, or another replica has objected.
                (None | Some(Seen::MayLiftAt(_)), Held) => Seen::MayProposeAt(now + FILES_AGREE_WITHIN),
                (None, Lifting) => Seen::MayLiftAt(now + FILES_AGREE_WITHIN),
            };
            self.0.insert(entry.clone(), seen);
            let state = match seen {
                Seen::InOurFile => Some(Held),
                _ if !file.is_settled => Some(state),
                Seen::MayProposeAt(time) if time <= now => Some(Lifting),
                Seen::MayLiftAt(time) if time <= now => None,
                Seen::MayProposeAt(time) | Seen::MayLiftAt(time) => {
                    again = Some(again.map_or(time, |earlier| earlier.min(time)));
                    Some(state)
                }
            };
            planned.extend(state.map(|state| (entry.clone(), state)));
        }
        (planned, again)
    }

    /// Call this once a proposal is stored, so that an objection is seen as one even if it comes at once.
    pub fn note_stored(&mut self, stored: &Entries, now: Instant) {
        for (entry, _) in stored.iter().filter(|(_, state)| **state == Lifting) {
            if let Some(seen @ &mut Seen::MayProposeAt(time)) = self.0.get_mut(entry) {
                *seen = Seen::MayLiftAt(time.max(now + TIME_TO_OBJECT));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy)]
    enum File {
        /// It has the ban, but nothing else tells which name the machine had.
        Banned,
        Clean,
        Unsettled,
    }
    use File::{Banned, Clean, Unsettled};

    fn entry() -> ShutOut {
        ShutOut { name: "a".parse().unwrap(), ban: "aws:i-1".parse().unwrap() }
    }

    /// Each step is a second, a replica, its file, and the entry's state after that replica has had its turn.
    fn play(steps: &[(u64, usize, File, Option<ShutOutState>)]) {
        let (start, mut replicas) = (Instant::now(), [Planner::default(), Planner::default()]);
        let mut list = Entries::from([(entry(), Held)]);
        for (number, &(second, replica, file, expected)) in steps.iter().enumerate() {
            let bans = matches!(file, Banned).then(|| entry().ban).into_iter().collect();
            let file = OwnFile { bans: &bans, is_settled: !matches!(file, Unsettled), targets: &Targets::default() };
            let now = start + Duration::from_secs(second);
            list = replicas[replica].plan(&list, &file, now).0;
            replicas[replica].note_stored(&list, now);
            assert_eq!(list.get(&entry()).copied(), expected, "step {number}");
        }
    }

    #[test]
    fn a_ban_that_leaves_the_file_is_lifted_after_the_time_to_object() {
        let (held, lifting) = (Some(Held), Some(Lifting));
        play(&[(0, 0, Banned, held), (9, 0, Clean, lifting), (11, 0, Clean, lifting), (12, 0, Clean, None)]);
    }

    #[test]
    fn a_file_that_never_had_the_ban_waits_two_minutes() {
        let (held, lifting) = (Some(Held), Some(Lifting));
        play(&[(0, 0, Clean, held), (119, 0, Clean, held), (120, 0, Clean, lifting), (123, 0, Clean, None)]);
    }

    #[test]
    fn a_replica_that_has_the_ban_objects_until_it_has_the_new_file_too() {
        let (held, lifting) = (Some(Held), Some(Lifting));
        play(&[
            (0, 0, Banned, held),
            (1, 0, Clean, lifting),
            (1, 1, Banned, held),
            (60, 0, Clean, held),
            (61, 1, Clean, lifting),
            (62, 0, Clean, lifting),
            (64, 0, Clean, lifting),
            (64, 1, Clean, None),
        ]);
    }

    #[test]
    fn an_unsettled_file_lifts_nothing() {
        play(&[(0, 0, Banned, Some(Held)), (1, 0, Unsettled, Some(Held)), (9999, 0, Unsettled, Some(Held))]);
    }

    #[test]
    fn a_master_comes_off_the_list_at_once() {
        let (bans, targets) = ([entry().ban].into(), Targets { masters: [entry()].into(), ..Targets::default() });
        let file = OwnFile { bans: &bans, is_settled: false, targets: &targets };
        assert_eq!(Planner::default().plan(&[(entry(), Held)].into(), &file, Instant::now()).0, Entries::new());
    }
}
