//! A list of things that expire. It is bounded, because those who ask to join choose what goes into it.

use std::time::Duration;

use crate::base::time::Deadline;

pub struct Recent<T> {
    capacity: usize,
    pub(super) entries: Vec<(Deadline, String, T)>,
}

impl<T> Recent<T> {
    pub fn at_most(capacity: usize) -> Self {
        Self { capacity, entries: Vec::new() }
    }

    /// The values that have this key and have not expired.
    pub fn of(&self, key: &str) -> impl Iterator<Item = &T> {
        self.entries
            .iter()
            .filter(move |(until, its_key, _)| its_key == key && !until.passed())
            .map(|(.., value)| value)
    }

    /// Returns false if the list is full.
    pub fn add(&mut self, key: &str, value: T, lifetime: Duration) -> bool {
        self.entries.retain(|(until, ..)| !until.passed());
        let has_room = self.entries.len() < self.capacity;
        if has_room {
            self.entries.push((Deadline::after(lifetime), key.to_owned(), value));
        }
        has_room
    }
}
