//! The threads that wait on the cloud and the API server. They exist only while there is work.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use anyhow::Result;
use log::warn;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::handler::{HangUp, Job};
use super::http::Response;
use crate::base::sync::{catch_panic, lock, spawn, wait};
use crate::base::time::Deadline;
use crate::base::watchdog::Watchdog;

/// When this many jobs wait for a thread, the next one is turned away.
const MAX_WAITING: usize = 260;
/// This many waiting jobs keep every thread busy, so more handshakes would gain nothing.
const PLENTY_WAITING: usize = 64;
/// If no job has started for this long, waiting will not make room.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const IDLE_LIFE: Duration = Duration::from_secs(10);

/// An id is never reused, so that a late answer cannot reach another peer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

pub struct Workers {
    max_threads: usize,
    watchdog: Watchdog,
    queue: Mutex<Queue>,
    submitted: Condvar,
    /// A job that panicked has no response.
    answers: Mutex<Vec<(ConnectionId, Option<Response>)>>,
    /// Wakes the listener when there are answers.
    pub answered: EventFd,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(ConnectionId, Box<dyn Job>, HangUp)>,
    threads: usize,
    idle: usize,
    /// The queue counts as moving until then. Each job that starts puts it off.
    moving_until: Option<Deadline>,
}

impl Workers {
    pub fn new(max_threads: usize) -> Result<Arc<Self>> {
        let answered = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        Ok(Arc::new(Self {
            max_threads,
            watchdog: Watchdog::default(),
            queue: Mutex::default(),
            submitted: Condvar::new(),
            answers: Mutex::default(),
            answered,
        }))
    }

    /// Gives the job back if there is no room for it.
    pub fn submit(
        self: &Arc<Self>,
        connection: ConnectionId,
        job: Box<dyn Job>,
        hang_up: HangUp,
    ) -> Result<(), Box<dyn Job>> {
        let mut queue = lock(&self.queue);
        if queue.waiting.len() >= queue.idle && queue.threads < self.max_threads {
            let workers = self.clone();
            match spawn("worker", Box::new(move || workers.work())) {
                Ok(()) => queue.threads += 1,
                Err(error) => warn!("{error:#}"),
            }
        }
        if queue.waiting.len() >= MAX_WAITING || queue.threads == 0 {
            return Err(job);
        }
        queue.waiting.push_back((connection, job, hang_up));
        if queue.idle > 0 {
            self.submitted.notify_one();
        }
        Ok(())
    }

    /// Whether there is plenty to do, and there will soon be room for more.
    pub fn are_busy(&self) -> bool {
        let queue = lock(&self.queue);
        queue.waiting.len() >= PLENTY_WAITING && queue.moving_until.is_some_and(|until| !until.passed())
    }

    /// Whether every thread that there can be is past its job's deadline.
    pub fn are_stuck(&self) -> bool {
        self.watchdog.overdue() >= self.max_threads
    }

    pub fn take_answers(&self) -> Vec<(ConnectionId, Option<Response>)> {
        let _ = self.answered.read();
        std::mem::take(&mut lock(&self.answers))
    }

    fn work(&self) {
        while let Some((connection, job, hang_up)) = self.next() {
            let response = self.watchdog.during(job.deadline(), || catch_panic(|| job.run(&hang_up)));
            lock(&self.answers).push((connection, response));
            let _ = self.answered.write(1);
        }
    }

    /// Waits for a job. `None` tells a thread that has been idle for long to end.
    fn next(&self) -> Option<(ConnectionId, Box<dyn Job>, HangUp)> {
        let retire = Deadline::after(IDLE_LIFE);
        let mut queue = lock(&self.queue);
        while queue.waiting.is_empty() && !retire.passed() {
            queue.idle += 1;
            queue = wait(&self.submitted, queue, retire.left());
            queue.idle -= 1;
        }
        let next = queue.waiting.pop_front();
        queue.moving_until = Some(Deadline::after(STUCK_AFTER));
        queue.threads -= usize::from(next.is_none());
        next
    }
}
