//! Whatever runs the server: its stop signals, and systemd's notification socket.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use log::warn;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

pub struct Supervisor(SignalFd);

/// Where panics cannot unwind, a bug would end the process, and its supervisor would wait ever longer
/// to start it again. We keep no state, so the same process can start afresh; nodes retry.
pub fn start_afresh_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let _ =
            writeln!(std::io::stderr(), "ERROR internal error, so the server starts afresh: {:?}", panic.to_string());
        // Bounds the rate, should the bug strike again at once.
        std::thread::sleep(Duration::from_millis(200));
        let mut arguments = std::env::args_os();
        let _ = Command::new("/proc/self/exe").arg0(arguments.next().unwrap_or_default()).args(arguments).exec();
    }));
}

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

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs itself in a child process, which panics the first time.
    #[test]
    fn a_panic_starts_the_same_process_afresh() {
        let Some(trace) = std::env::var_os("PANIC_TRACE") else {
            let trace = tempfile::NamedTempFile::new().unwrap();
            let mut child = Command::new(std::env::current_exe().unwrap());
            child.arg("a_panic_starts_the_same_process_afresh").env("PANIC_TRACE", trace.path());
            let child =
                child.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped()).spawn().unwrap();
            let id = child.id();
            assert!(child.wait_with_output().unwrap().status.success());
            return assert_eq!(std::fs::read_to_string(&trace).unwrap(), format!("{id} {id} "));
        };
        let earlier = std::fs::read_to_string(&trace).unwrap();
        std::fs::write(&trace, format!("{earlier}{} ", std::process::id())).unwrap();
        start_afresh_on_panic();
        assert!(!earlier.is_empty(), "the first run panics");
    }
}
