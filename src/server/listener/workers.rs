//! The threads that wait on the cloud and the API server. They exist only while there is work.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use anyhow::Result;
use log::warn;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::ConnectionId;
use crate::base::sync::{contain, lock, spawn, wait};
use crate::base::time::Deadline;
use crate::server::Server;
use crate::server::http::Response;
use crate::server::join::Join;

const MAX_THREADS: usize = 24;
/// Past this, the answer is 503.
const MAX_WAITING: usize = 300;
/// Enough to keep every thread busy.
const PLENTY_WAITING: usize = 100;
/// With no request started for this long, the queue is stuck, not busy.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const IDLE_LIFE: Duration = Duration::from_secs(10);

pub struct Workers {
    server: Arc<Server>,
    queue: Mutex<Queue>,
    submitted: Condvar,
    answers: Mutex<Vec<(ConnectionId, Response)>>,
    /// Wakes the listener when there are answers.
    pub answered: EventFd,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(ConnectionId, Box<Join>)>,
    threads: usize,
    idle: usize,
    moving_until: Option<Deadline>,
}

impl Workers {
    pub fn new(server: Arc<Server>) -> Result<Arc<Self>> {
        let answered = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        Ok(Arc::new(Self {
            server,
            queue: Mutex::default(),
            submitted: Condvar::new(),
            answers: Mutex::default(),
            answered,
        }))
    }

    /// Gives the join back if there is no room for it.
    pub fn submit(self: &Arc<Self>, connection: ConnectionId, join: Box<Join>) -> Result<(), Box<Join>> {
        let mut queue = lock(&self.queue);
        if queue.waiting.len() >= queue.idle && queue.threads < MAX_THREADS {
            let workers = self.clone();
            match spawn("worker", Box::new(move || workers.work())) {
                Ok(()) => queue.threads += 1,
                Err(error) => warn!("{error:#}"),
            }
        }
        if queue.waiting.len() >= MAX_WAITING || queue.threads == 0 {
            return Err(join);
        }
        queue.waiting.push_back((connection, join));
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

    pub fn take_answers(&self) -> Vec<(ConnectionId, Response)> {
        let _ = self.answered.read();
        std::mem::take(&mut lock(&self.answers))
    }

    fn work(&self) {
        while let Some((connection, join)) = self.next() {
            let Some(response) = contain(|| join.run(&self.server)) else { continue };
            lock(&self.answers).push((connection, response));
            let _ = self.answered.write(1);
        }
    }

    fn next(&self) -> Option<(ConnectionId, Box<Join>)> {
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
