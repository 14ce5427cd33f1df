//! Whatever runs the server: its stop signals, and systemd's notification socket.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use anyhow::Result;
use log::warn;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

pub struct Supervisor(SignalFd);

impl Supervisor {
    /// Call this before any thread starts, so that all of them inherit the signal mask.
    pub fn connect() -> Result<Self> {
        let stop = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
        stop.thread_block()?;
        Ok(Self(SignalFd::with_flags(&stop, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }

    /// Readable when there is a signal for [`Self::wants_stop`] to take.
    pub fn signals(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub fn wants_stop(&self) -> bool {
        matches!(self.0.read_signal(), Ok(Some(_)))
    }

    pub fn allow_start_to_take(&self, time: Duration) {
        self.notify(&format!("EXTEND_TIMEOUT_USEC={}", time.as_micros()));
    }

    pub fn notify(&self, state: &str) {
        let Ok(socket) = std::env::var("NOTIFY_SOCKET") else { return };
        let address = match socket.strip_prefix('@') {
            Some(name) => SocketAddr::from_abstract_name(name),
            None => SocketAddr::from_pathname(&socket),
        };
        if let Err(error) =
            address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address))
        {
            warn!("cannot notify systemd at {socket}: {error}");
        }
    }
}
