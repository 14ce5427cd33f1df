//! Threads and locks that outlive a panic elsewhere.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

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

/// Calls `step` again and again on a thread of its own.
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

/// A value that one thread replaces while others use it.
#[derive(Default)]
pub struct Current<T>(Mutex<Arc<T>>);

impl<T> Current<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(Arc::new(value)))
    }

    pub fn get(&self) -> Arc<T> {
        lock(&self.0).clone()
    }

    pub fn set(&self, value: T) {
        let _dropped_after_unlocking = std::mem::replace(&mut *lock(&self.0), Arc::new(value));
    }
}

pub use catch_panic as contain;
