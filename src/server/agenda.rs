//! Work that is due at a time, with at most one item for each key.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::base::sync::{lock, wait};
use crate::base::time::Deadline;

pub struct Agenda<K, V> {
    items: Mutex<Items<K, V>>,
    changed: Condvar,
}

struct Items<K, V> {
    by_key: BTreeMap<K, (Deadline, V)>,
    by_time: BTreeSet<(Deadline, K)>,
}

impl<K, V> Default for Agenda<K, V> {
    fn default() -> Self {
        Self { items: Mutex::new(Items { by_key: BTreeMap::new(), by_time: BTreeSet::new() }), changed: Condvar::new() }
    }
}

impl<K: Clone + Ord, V> Agenda<K, V> {
    /// Replaces the key's item.
    pub fn schedule(&self, key: K, value: V, after: Duration) {
        self.insert(key, value, after, true);
    }

    /// Leaves the key's item, if it has one.
    pub fn schedule_if_absent(&self, key: K, value: V, after: Duration) {
        self.insert(key, value, after, false);
    }

    fn insert(&self, key: K, value: V, after: Duration, replace: bool) {
        let mut items = lock(&self.items);
        if !replace && items.by_key.contains_key(&key) {
            return;
        }
        items.remove(&key);
        let due = Deadline::after(after);
        let is_first = items.by_time.first().is_none_or(|(first, _)| due < *first);
        items.by_time.insert((due, key.clone()));
        items.by_key.insert(key, (due, value));
        if is_first {
            self.changed.notify_one();
        }
    }

    pub fn cancel(&self, key: &K) {
        lock(&self.items).remove(key);
    }

    pub fn get(&self, key: &K) -> Option<V>
    where
        V: Copy,
    {
        lock(&self.items).by_key.get(key).map(|(_, value)| *value)
    }

    /// Waits for the next item that is due.
    pub fn take(&self) -> (K, V) {
        let mut items = lock(&self.items);
        loop {
            let first = items.by_time.first().cloned();
            if let Some((due, key)) = &first
                && due.passed()
                && let Some(value) = items.remove(key)
            {
                // While this thread works, another must mind the next item, unless that is far off.
                if items.by_time.first().is_some_and(|(next, _)| next.left() < Duration::from_secs(30)) {
                    self.changed.notify_one();
                }
                return (key.clone(), value);
            }
            items = wait(&self.changed, items, first.map_or(Duration::from_secs(3600), |(due, _)| due.left()));
        }
    }
}

impl<K: Clone + Ord, V> Items<K, V> {
    fn remove(&mut self, key: &K) -> Option<V> {
        let (due, value) = self.by_key.remove(key)?;
        self.by_time.remove(&(due, key.clone()));
        Some(value)
    }
}
