//! How an answer gets from another thread back to the listener.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::http::Response;
use crate::base::sync::lock;

/// An id is never reused, so that a late answer cannot reach another peer.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(pub u64);

pub struct Answers {
    given: Mutex<Vec<(ConnectionId, Response)>>,
    /// It is readable while there are answers.
    pub wake_up: EventFd,
}

/// The way to answer one request later.
pub struct Answerer {
    pub(super) answers: Arc<Answers>,
    pub(super) connection: ConnectionId,
    pub(super) has_hung_up: Arc<AtomicBool>,
}

impl Answers {
    pub fn new() -> Result<Arc<Self>> {
        let wake_up = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        Ok(Arc::new(Self { given: Mutex::default(), wake_up }))
    }

    pub fn take(&self) -> Vec<(ConnectionId, Response)> {
        let _ = self.wake_up.read();
        std::mem::take(&mut lock(&self.given))
    }
}

impl Answerer {
    pub fn peer_has_hung_up(&self) -> bool {
        self.has_hung_up.load(Ordering::Relaxed)
    }

    pub fn answer(self, response: Response) {
        lock(&self.answers.given).push((self.connection, response));
        let _ = self.answers.wake_up.write(1);
    }
}
