//! Tasks that are due at a time, and the threads that do them. Threads start when there is work, and end when idle.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use log::warn;

use super::sync::{catch_panic, lock, spawn, wait};
use super::time::Deadline;

const IDLE_LIFE: Duration = Duration::from_secs(10);

pub type Task = Box<dyn FnOnce() + Send>;

/// It holds at most one waiting task for each key. The one that has been due for the longest starts first.
pub struct Agenda {
    name: &'static str,
    max_threads: usize,
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

struct Backlog {
    waiting: BTreeMap<(Deadline, Arc<str>), Task>,
    due_by_key: BTreeMap<Arc<str>, Deadline>,
    threads: usize,
    running: usize,
    last_start: Instant,
}

/// How an agenda is getting on.
pub struct Load {
    pub waiting: usize,
    pub running: usize,
    pub since_last_start: Duration,
}

impl Agenda {
    pub fn new(name: &'static str, max_threads: usize) -> Arc<Self> {
        let backlog = Backlog {
            waiting: BTreeMap::new(),
            due_by_key: BTreeMap::new(),
            threads: 0,
            running: 0,
            last_start: Instant::now(),
        };
        Arc::new(Self { name, max_threads, backlog: Mutex::new(backlog), changed: Condvar::new() })
    }

    /// If the key has a task already, the one that is due sooner stays.
    pub fn schedule(self: &Arc<Self>, key: &str, after: Duration, task: Task) {
        let key = Arc::<str>::from(key);
        let due = Deadline::after(after);
        let mut backlog = lock(&self.backlog);
        if backlog.due_by_key.get(&key).is_some_and(|other| *other <= due) {
            return;
        }
        backlog.remove(&key);
        backlog.due_by_key.insert(key.clone(), due);
        backlog.waiting.insert((due, key), task);
        self.find_a_thread(&mut backlog);
    }

    pub fn cancel(&self, key: &str) {
        lock(&self.backlog).remove(key);
    }

    pub fn cancel_all(&self) {
        let mut backlog = lock(&self.backlog);
        backlog.waiting.clear();
        backlog.due_by_key.clear();
    }

    pub fn load(&self) -> Load {
        let backlog = lock(&self.backlog);
        Load {
            waiting: backlog.waiting.len(),
            running: backlog.running,
            since_last_start: backlog.last_start.elapsed(),
        }
    }

    /// Whether every thread that there can be has been at its task for longer than this.
    pub fn is_stuck_for(&self, longest: Duration) -> bool {
        let load = self.load();
        load.running == self.max_threads && load.since_last_start > longest
    }

    /// Sees to it that a thread looks at the waiting tasks.
    fn find_a_thread(self: &Arc<Self>, backlog: &mut Backlog) {
        if backlog.threads > backlog.running {
            self.changed.notify_one();
        } else if backlog.threads < self.max_threads {
            let agenda = self.clone();
            match spawn(self.name, Box::new(move || agenda.work())) {
                Ok(()) => backlog.threads += 1,
                Err(error) => warn!("{error:#}"),
            }
        }
    }

    fn work(self: &Arc<Self>) {
        while let Some(task) = self.next() {
            catch_panic(task);
            lock(&self.backlog).running -= 1;
        }
    }

    /// Waits for a task that is due. `None` tells a thread that is not needed to end.
    fn next(self: &Arc<Self>) -> Option<Task> {
        let retire = Deadline::after(IDLE_LIFE);
        let mut backlog = lock(&self.backlog);
        loop {
            let first = backlog.waiting.keys().next().cloned();
            if let Some((_, key)) = first.as_ref().filter(|(due, _)| due.passed()) {
                let task = backlog.remove(key);
                backlog.running += 1;
                backlog.last_start = Instant::now();
                if !backlog.waiting.is_empty() {
                    self.find_a_thread(&mut backlog);
                }
                return task;
            }
            let another_is_idle = backlog.threads - backlog.running > 1;
            if retire.passed() && (first.is_none() || another_is_idle) {
                backlog.threads -= 1;
                self.changed.notify_one();
                return None;
            }
            backlog = wait(&self.changed, backlog, first.map_or(IDLE_LIFE, |(due, _)| due.left().min(IDLE_LIFE)));
        }
    }
}

impl Backlog {
    fn remove(&mut self, key: &str) -> Option<Task> {
        let (key, due) = self.due_by_key.remove_entry(key)?;
        self.waiting.remove(&(due, key))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    const NOW: Duration = Duration::ZERO;
    const NEVER: Duration = Duration::from_secs(3600);

    #[test]
    fn each_key_keeps_its_soonest_task_and_a_busy_agenda_is_stuck() {
        let (agenda, gate, (done, results)) = (Agenda::new("test", 1), Arc::new(Barrier::new(2)), mpsc::channel());
        let other_side = gate.clone();
        agenda.schedule("gate", NOW, Box::new(move || _ = (other_side.wait(), other_side.wait())));
        gate.wait();
        for (key, after, number) in [("a", NEVER, 0), ("b", NOW, 1), ("c", NOW, 2), ("b", NOW, 3), ("a", NOW, 4)] {
            let done = done.clone();
            agenda.schedule(key, after, Box::new(move || done.send(number).unwrap()));
        }
        agenda.cancel("c");
        assert_eq!((agenda.load().waiting, agenda.is_stuck_for(NOW), agenda.is_stuck_for(NEVER)), (2, true, false));
        gate.wait();
        assert_eq!([results.recv().unwrap(), results.recv().unwrap()], [1, 4]);
    }

    #[test]
    fn threads_start_for_work_that_waits_and_outlive_a_panic() {
        let (agenda, all_at_once) = (Agenda::new("test", 4), Arc::new(Barrier::new(5)));
        agenda.schedule("bug", NOW, Box::new(|| panic!("a bug")));
        for key in ["a", "b", "c", "d"] {
            let all_at_once = all_at_once.clone();
            agenda.schedule(key, NOW, Box::new(move || _ = all_at_once.wait()));
        }
        all_at_once.wait();
        assert_eq!(lock(&agenda.backlog).threads, 4);
    }
}
