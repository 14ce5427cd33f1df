//! Threads and locks that outlive a panic elsewhere.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use super::time::Deadline;

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn wait<'a, T>(signal: &Condvar, guard: MutexGuard<'a, T>, longest: Duration) -> MutexGuard<'a, T> {
    signal.wait_timeout(guard, longest).unwrap_or_else(PoisonError::into_inner).0
}

/// `None` if `work` panicked.
pub fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).ok()
}

pub fn spawn(name: &str, work: Box<dyn FnOnce() + Send>) -> Result<()> {
    let thread = thread::Builder::new().name(name.to_owned()).stack_size(512 << 10);
    thread.spawn(work).map(drop).with_context(|| format!("cannot start the {name} thread"))
}

/// Calls `step` again and again on a thread of its own. After a panic it pauses, in case the bug strikes each time.
pub fn repeat(name: &str, mut step: impl FnMut() + Send + 'static) -> Result<()> {
    let forever = move || {
        loop {
            if catch_panic(&mut step).is_none() {
                thread::sleep(Duration::from_secs(1));
            }
        }
    };
    spawn(name, Box::new(forever))
}

/// A value that one thread replaces while others use it. Clones share the one value.
#[derive(Default)]
pub struct Current<T>(Arc<Mutex<Arc<T>>>);

impl<T> Current<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(Mutex::new(Arc::new(value))))
    }

    pub fn get(&self) -> Arc<T> {
        lock(&self.0).clone()
    }

    pub fn set(&self, value: T) {
        let _dropped_after_unlocking = std::mem::replace(&mut *lock(&self.0), Arc::new(value));
    }
}

impl<T> Clone for Current<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Wakes one thread at the earliest time that anybody has asked for.
#[derive(Default)]
pub struct Alarm {
    due: Mutex<Option<Deadline>>,
    changed: Condvar,
}

impl Alarm {
    pub fn ring(&self) {
        self.ring_within(Duration::ZERO);
    }

    pub fn ring_within(&self, longest: Duration) {
        let mut due = lock(&self.due);
        *due = Some(due.map_or(Deadline::after(longest), |due| due.within(longest)));
        self.changed.notify_one();
    }

    pub fn wait(&self) {
        let mut due = lock(&self.due);
        while !due.is_some_and(Deadline::passed) {
            let pause = due.map_or(Duration::from_secs(3600), Deadline::left);
            due = wait(&self.changed, due, pause);
        }
        *due = None;
    }
}
