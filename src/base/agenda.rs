//! Work that is due at a time, and the threads that do it. Threads start when there is work, and end when idle.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use anyhow::Result;
use log::warn;

use super::sync::{catch_panic, lock, spawn, wait};
use super::time::Deadline;

const IDLE_LIFE: Duration = Duration::from_secs(10);

/// Among the items that are due, the highest rank goes first, and then the one that was due first.
pub type Rank = u64;

/// It is given an item's key and value.
pub type Work<V> = Box<dyn Fn(&str, V) + Send + Sync>;

/// It holds at most one item for each key.
pub struct Agenda<V> {
    state: Mutex<State<V>>,
    changed: Condvar,
}

struct State<V> {
    items: HashMap<Arc<str>, Item<V>>,
    order: Order,
    threads: usize,
    idle_threads: usize,
}

struct Item<V> {
    due: Deadline,
    rank: Rank,
    value: V,
}

#[derive(Default)]
struct Order {
    /// By time alone, so every rank here is zero.
    later: BTreeSet<Place>,
    now: BTreeSet<Place>,
}

type Place = (Reverse<Rank>, Deadline, Arc<str>);

struct Crew<V> {
    name: &'static str,
    max_threads: usize,
    work: Work<V>,
}

impl<V> Default for Agenda<V> {
    fn default() -> Self {
        let state = State { items: HashMap::new(), order: Order::default(), threads: 0, idle_threads: 0 };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }
}

impl<V: Send + 'static> Agenda<V> {
    /// Replaces the key's item, if it has one.
    pub fn schedule(&self, key: &str, value: V, after: Duration, rank: Rank) {
        self.insert(&mut lock(&self.state), key, Item { due: Deadline::after(after), rank, value });
    }

    /// Leaves the key's item, if it has one.
    pub fn schedule_if_absent(&self, key: &str, value: V, after: Duration, rank: Rank) {
        let mut state = lock(&self.state);
        if !state.items.contains_key(key) {
            self.insert(&mut state, key, Item { due: Deadline::after(after), rank, value });
        }
    }

    /// Leaves the key's item only if that is due sooner.
    pub fn schedule_within(&self, key: &str, value: V, longest: Duration) {
        let (mut state, due) = (lock(&self.state), Deadline::after(longest));
        if state.items.get(key).is_none_or(|item| due < item.due) {
            self.insert(&mut state, key, Item { due, rank: 0, value });
        }
    }

    pub fn cancel(&self, key: &str) -> Option<V> {
        lock(&self.state).remove(key)
    }

    pub fn keys(&self) -> Vec<Arc<str>> {
        lock(&self.state).items.keys().cloned().collect()
    }

    /// Calls `work` for each item when it is due, for as long as the process runs.
    pub fn serve(self: &Arc<Self>, name: &'static str, max_threads: usize, work: Work<V>) -> Result<()> {
        self.add_thread(&mut lock(&self.state), &Arc::new(Crew { name, max_threads, work }))
    }

    fn insert(&self, state: &mut State<V>, key: &str, item: Item<V>) {
        state.remove(key);
        let place = (Reverse(0), item.due, Arc::from(key));
        // An idle thread sleeps only until the first item, so it has to hear of an earlier one.
        if state.order.later.first().is_none_or(|first| place < *first) {
            self.changed.notify_one();
        }
        state.items.insert(place.2.clone(), item);
        state.order.later.insert(place);
    }

    fn add_thread(self: &Arc<Self>, state: &mut State<V>, crew: &Arc<Crew<V>>) -> Result<()> {
        let (agenda, own_crew) = (self.clone(), crew.clone());
        let keep_working = move || {
            while let Some((key, value)) = agenda.take(&own_crew) {
                catch_panic(|| (own_crew.work)(&key, value));
            }
        };
        spawn(crew.name, Box::new(keep_working)).map(|()| state.threads += 1)
    }

    /// Waits for an item that is due. `None` tells a thread that is not needed to end.
    fn take(self: &Arc<Self>, crew: &Arc<Crew<V>>) -> Option<(Arc<str>, V)> {
        let mut state = lock(&self.state);
        let retire = Deadline::after(IDLE_LIFE);
        loop {
            if let Some(found) = state.take_due() {
                // While this thread works, another has to look after the next item.
                if state.idle_threads == 0 && state.threads < crew.max_threads {
                    self.add_thread(&mut state, crew).unwrap_or_else(|error| warn!("{error:#}"));
                } else if !state.items.is_empty() {
                    self.changed.notify_one();
                }
                return Some(found);
            }
            if retire.passed() && state.idle_threads > 0 {
                state.threads -= 1;
                self.changed.notify_one();
                return None;
            }
            let longest = if state.threads > 1 { IDLE_LIFE } else { Duration::from_secs(3600) };
            let pause = state.order.later.first().map_or(longest, |(_, due, _)| due.left().min(longest));
            state.idle_threads += 1;
            state = wait(&self.changed, state, pause);
            state.idle_threads -= 1;
        }
    }
}

impl<V> State<V> {
    fn take_due(&mut self) -> Option<(Arc<str>, V)> {
        while self.order.later.first().is_some_and(|(_, due, _)| due.passed())
            && let Some((_, due, key)) = self.order.later.pop_first()
        {
            let rank = self.items.get(&key).map_or(0, |item| item.rank);
            self.order.now.insert((Reverse(rank), due, key));
        }
        let (_, _, key) = self.order.now.pop_first()?;
        self.items.remove(&key).map(|item| (key, item.value))
    }

    fn remove(&mut self, key: &str) -> Option<V> {
        let (key, Item { due, rank, value }) = self.items.remove_entry(key)?;
        if !self.order.later.remove(&(Reverse(0), due, key.clone())) {
            self.order.now.remove(&(Reverse(rank), due, key));
        }
        Some(value)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    const NOW: Duration = Duration::ZERO;
    const NEVER: Duration = Duration::from_secs(3600);

    #[test]
    fn what_is_due_goes_by_rank_and_then_by_time() {
        let agenda = Agenda::default();
        for (key, after, rank) in
            [("a", NOW, 0), ("b", NOW, 0), ("urgent", NOW, 9), ("later", NEVER, 9), ("c", NEVER, 0)]
        {
            agenda.schedule(key, "first", after, rank);
        }
        agenda.schedule("cancelled", "first", NOW, 5);
        assert_eq!(agenda.cancel("cancelled"), Some("first"));
        agenda.schedule_if_absent("a", "second", NOW, 20);
        agenda.schedule_within("b", "second", NEVER);
        agenda.schedule_within("c", "second", NOW);
        let taken = std::iter::from_fn(|| lock(&agenda.state).take_due()).map(|(key, value)| format!("{key} {value}"));
        assert_eq!(taken.collect::<Vec<_>>(), ["urgent first", "a first", "b first", "c second"]);
    }

    #[test]
    fn threads_start_for_work_that_waits_and_outlive_a_panic() {
        let (agenda, all_at_once, (done, results)) = (Arc::new(Agenda::default()), Barrier::new(4), mpsc::channel());
        let work = move |key: &str, ()| {
            assert_ne!(key, "bug");
            all_at_once.wait();
            done.send(()).unwrap();
        };
        agenda.serve("test", 4, Box::new(work)).unwrap();
        ["bug", "a", "b", "c", "d"].into_iter().for_each(|key| agenda.schedule(key, (), NOW, 0));
        (0..4).for_each(|_| results.recv_timeout(Duration::from_secs(60)).unwrap());
        assert_eq!(lock(&agenda.state).threads, 4);
    }
}
