//! Who gets room and who gives it up when there is too little. Nothing here does I/O.
//!
//! Room goes to the address that holds the least, and is taken from the address that holds the most. No address has
//! a quota, so a fleet behind one NAT can use all the room that nobody else wants.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Instant;

use super::inbox::ConnectionId;

/// How much each address holds.
#[derive(Default)]
pub struct Holdings {
    by_address: BTreeMap<IpAddr, usize>,
    total: usize,
}

/// A connection on which it is the peer's turn.
pub struct Stalled {
    pub id: ConnectionId,
    pub peer: IpAddr,
    /// How many stalled connections its address has. [`evictable`] fills it in.
    pub held_by_peer: usize,
    since: Instant,
    is_past_its_grace: bool,
}

impl Holdings {
    pub fn add(&mut self, address: IpAddr) {
        *self.by_address.entry(address).or_default() += 1;
        self.total += 1;
    }

    pub fn remove(&mut self, address: IpAddr) {
        let Some(held) = self.by_address.get_mut(&address) else { return };
        *held -= 1;
        self.total -= 1;
        if *held == 0 {
            self.by_address.remove(&address);
        }
    }

    pub fn total(&self) -> usize {
        self.total
    }

    fn of(&self, address: IpAddr) -> usize {
        self.by_address.get(&address).copied().unwrap_or(0)
    }
}

impl Stalled {
    pub fn new(id: ConnectionId, peer: IpAddr, since: Instant, is_past_its_grace: bool) -> Self {
        Self { id, peer, held_by_peer: 0, since, is_past_its_grace }
    }
}

/// The position in `waiting`, which is oldest first, of the connection whose address holds the least.
/// Among equals it is the newest, because under overload the oldest would give up just as we answered it.
pub fn next_to_admit(
    waiting: impl DoubleEndedIterator<Item = IpAddr> + ExactSizeIterator,
    holdings: &Holdings,
) -> Option<usize> {
    let mut best: Option<(usize, IpAddr, usize)> = None;
    for (position, address) in waiting.enumerate().rev() {
        // Thousands can be waiting, so we skip the look-ups that cannot change the choice.
        match best {
            Some((0, ..)) => break,
            Some((_, chosen, _)) if chosen == address => {}
            Some((least, ..)) if holdings.of(address) >= least => {}
            _ => best = Some((holdings.of(address), address, position)),
        }
    }
    best.map(|(.., position)| position)
}

/// The connections that may be closed, with the one to close first at the end.
///
/// Half of the stalled connections are always left to finish: those of the addresses that hold the least and, among
/// equals, the oldest. Without that, a crowd of slow machines would push each other out and none would ever join.
/// Of the other half, the address that holds the most gives up its oldest first.
pub fn evictable(mut stalled: Vec<Stalled>) -> Vec<Stalled> {
    let mut holdings = Holdings::default();
    stalled.iter().for_each(|connection| holdings.add(connection.peer));
    stalled.iter_mut().for_each(|connection| connection.held_by_peer = holdings.of(connection.peer));

    stalled.sort_unstable_by_key(|connection| (connection.held_by_peer, connection.since));
    let mut exposed = stalled.split_off(stalled.len() / 2);
    exposed.retain(|connection| connection.is_past_its_grace);
    exposed.sort_unstable_by_key(|connection| (connection.held_by_peer, Reverse(connection.since)));
    exposed
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Each letter is an address, in either case.
    fn address(letter: char) -> IpAddr {
        [192, 0, 2, letter.to_ascii_lowercase() as u8].into()
    }

    #[test]
    fn room_is_taken_from_the_address_that_holds_the_most_and_half_may_finish() {
        // The connections are oldest first, and a capital is still within its grace.
        for (connections, closed_in_order) in [
            ("", &[][..]),
            ("a", &[0]),
            ("A", &[]),
            ("abbbbb", &[3, 4, 5]),
            ("bbbbba", &[2, 3, 4]),
            ("aBBBBB", &[]),
            ("aaaaaa", &[3, 4, 5]),
            ("aaaaAA", &[3]),
            ("abcdef", &[3, 4, 5]),
            ("abcdee", &[4, 5, 3]),
            ("abcdEE", &[3]),
        ] {
            let start = Instant::now();
            let stalled = connections.chars().zip(0..).map(|(letter, id)| {
                Stalled::new(ConnectionId(id), address(letter), start + Duration::from_secs(id), letter.is_lowercase())
            });
            let order: Vec<_> = evictable(stalled.collect()).iter().rev().map(|connection| connection.id.0).collect();
            assert_eq!(order, closed_in_order, "{connections}");
        }
    }

    #[test]
    fn room_goes_to_the_newest_of_the_address_that_holds_the_least() {
        for (held, waiting, admitted) in [
            ("", "", None),
            ("", "abc", Some(2)),
            ("aaa", "aaa", Some(2)),
            ("aaa", "baa", Some(0)),
            ("aaabbc", "bccba", Some(2)),
            ("ab", "ab", Some(1)),
        ] {
            let mut holdings = Holdings::default();
            held.chars().chain(['b']).for_each(|letter| holdings.add(address(letter)));
            holdings.remove(address('b'));
            let addresses: Vec<_> = waiting.chars().map(address).collect();
            assert_eq!(next_to_admit(addresses.into_iter(), &holdings), admitted, "{held} {waiting}");
            assert_eq!(holdings.total(), held.len());
        }
    }
}
