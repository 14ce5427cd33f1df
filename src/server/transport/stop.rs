//! Telling the listener, from another thread, to stop.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use nix::sys::eventfd::{EfdFlags, EventFd};

pub struct Stop {
    requested: AtomicBool,
    wake_up: EventFd,
}

impl Stop {
    pub fn new() -> Result<Self> {
        let wake_up = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        Ok(Self { requested: AtomicBool::new(false), wake_up })
    }

    pub fn request(&self) {
        self.requested.store(true, Ordering::Relaxed);
        let _ = self.wake_up.write(1);
    }

    pub fn is_requested(&self) -> bool {
        self.requested.load(Ordering::Relaxed)
    }
}

/// It becomes readable at the request.
impl AsFd for Stop {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wake_up.as_fd()
    }
}
