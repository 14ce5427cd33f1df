//! Opening a TCP connection to whichever address of several hosts answers first.
//!
//! A dead address cannot be told from a slow link by waiting. So each attempt gets only a short head start, and then
//! the next one runs beside it, as in RFC 8305 ("Happy Eyeballs").

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage};

use super::resolver::{self, Lookup};
use super::url::BaseUrl;
use crate::base::sync::lock;
use crate::base::time::Deadline;

const HEAD_START: Duration = Duration::from_millis(250);
/// In this time the kernel sends at least four SYNs, which is enough for a link that loses many.
const LONGEST_CONNECT: Duration = Duration::from_secs(10);
/// glibc takes up to three name servers, and by default gives each five seconds, twice.
const LONGEST_LOOKUP: Duration = Duration::from_secs(31);
const MAX_SILENT_ADDRESSES: usize = 32;

/// The addresses that have let this process wait, with the latest at the end. They are dialled last.
static SILENT: Mutex<Vec<SocketAddr>> = Mutex::new(Vec::new());

/// Yields the outcome for every address of every host, in the order in which they become known. Attempts that have
/// begun go on while the caller uses a connection, so dead addresses use up their time together.
pub struct Dialler<'a> {
    hosts: Vec<&'a BaseUrl>,
    deadline: Deadline,
    /// How many addresses of each host to pass over at first.
    address_shift: usize,
    waiting: VecDeque<Step<'a>>,
    /// Oldest first.
    running: Vec<Attempt<'a>>,
    has_connected: bool,
}

/// How one attempt has ended.
pub struct Dialled<'a> {
    pub host: &'a BaseUrl,
    /// `None` if the host's name did not resolve.
    pub address: Option<SocketAddr>,
    pub socket: Result<TcpStream>,
}

#[derive(Clone, Copy)]
struct Step<'a> {
    host: &'a BaseUrl,
    /// `None` if the host has to be looked up.
    address: Option<SocketAddr>,
}

struct Attempt<'a> {
    host: &'a BaseUrl,
    work: Work,
    deadline: Deadline,
}

enum Work {
    Lookup(Lookup),
    Connect(SocketAddr, TcpStream),
}

/// Makes this address the last to be dialled, so that a process pays for a dead one only once.
pub(super) fn note_silence(address: SocketAddr) {
    let mut silent = lock(&SILENT);
    silent.retain(|known| *known != address);
    if silent.len() == MAX_SILENT_ADDRESSES {
        silent.remove(0);
    }
    silent.push(address);
}

impl<'a> Dialler<'a> {
    /// As `rotation` counts up from zero, every address of every host comes first at some time.
    pub fn new(hosts: impl IntoIterator<Item = &'a BaseUrl>, rotation: usize, deadline: Deadline) -> Self {
        let mut hosts: Vec<_> = hosts.into_iter().collect();
        let count = hosts.len().max(1);
        hosts.rotate_left(rotation % count);
        let mut dialler = Self {
            hosts: hosts.clone(),
            deadline,
            address_shift: rotation / count,
            waiting: VecDeque::new(),
            running: Vec::new(),
            has_connected: false,
        };
        for host in hosts.into_iter().rev() {
            match resolver::known_addresses(&host.host) {
                Some(addresses) => dialler.put_first(host, addresses),
                None => dialler.waiting.push_front(Step { host, address: None }),
            }
        }
        dialler
    }

    /// Whether any outcome is still to come.
    pub fn has_more(&self) -> bool {
        !self.waiting.is_empty() || !self.running.is_empty()
    }

    fn put_first(&mut self, host: &'a BaseUrl, mut addresses: Vec<IpAddr>) {
        let shift = self.address_shift % addresses.len().max(1);
        addresses.rotate_left(shift);
        for address in addresses.into_iter().rev() {
            self.waiting.push_front(Step { host, address: Some(SocketAddr::new(address, host.port())) });
        }
    }

    /// The first waiting step that has never been silent or, failing that, the one whose silence is longest ago.
    fn take_next_step(&mut self) -> Option<Step<'a>> {
        let silent = lock(&SILENT);
        let last_silence = |step: &Step| silent.iter().position(|address| Some(*address) == step.address);
        let (position, _) = self.waiting.iter().enumerate().min_by_key(|(_, step)| last_silence(step))?;
        self.waiting.remove(position)
    }

    fn start(&mut self, step: Step<'a>) -> Result<()> {
        let (work, longest) = match step.address {
            Some(address) => (Work::Connect(address, start_connecting(address)?), LONGEST_CONNECT),
            None => (Work::Lookup(Lookup::start(&step.host.host)?), LONGEST_LOOKUP),
        };
        self.running.push(Attempt { host: step.host, work, deadline: self.deadline.within(longest) });
        Ok(())
    }

    /// The position of the oldest attempt that has finished or run out of time, if one does within `longest`.
    fn wait_for_an_attempt(&self, longest: Duration) -> Option<usize> {
        let wait = self.running.iter().map(|attempt| attempt.deadline.left()).min()?.min(longest);
        // `poll` counts whole milliseconds, and must not return just before a deadline.
        let timeout = PollTimeout::try_from(wait + Duration::from_micros(999)).unwrap_or(PollTimeout::MAX);
        let mut descriptors: Vec<_> = self.running.iter().map(Attempt::descriptor).collect();
        // After an error, such as an interruption, no descriptor is ready, and the caller asks again.
        let _ = poll(&mut descriptors, timeout);
        let finished = descriptors.iter().position(|descriptor| descriptor.any() == Some(true));
        finished.or_else(|| self.running.iter().position(|attempt| attempt.deadline.passed()))
    }

    /// `None` for a look-up that succeeded, whose addresses are dialled next.
    fn finish(&mut self, position: usize) -> Option<Dialled<'a>> {
        let Attempt { host, work, .. } = self.running.remove(position);
        match work {
            Work::Lookup(lookup) => match lookup.result() {
                Ok(addresses) => {
                    self.put_first(host, addresses);
                    None
                }
                Err(error) => Some(Dialled { host, address: None, socket: Err(error) }),
            },
            Work::Connect(address, socket) => {
                let socket = finish_connecting(address, socket);
                if socket.is_ok() {
                    self.has_connected = true;
                    self.note_overtaken(position);
                }
                Some(Dialled { host, address: Some(address), socket })
            }
        }
    }

    /// The first `count` attempts had a head start on the one that has just connected.
    fn note_overtaken(&self, count: usize) {
        for attempt in &self.running[..count] {
            if let Work::Connect(address, _) = attempt.work {
                note_silence(address);
            }
        }
    }
}

impl<'a> Iterator for Dialler<'a> {
    type Item = Dialled<'a>;

    fn next(&mut self) -> Option<Dialled<'a>> {
        while self.has_more() {
            let mut finished = self.wait_for_an_attempt(Duration::ZERO);
            if finished.is_none() {
                if let Some(step) = self.take_next_step()
                    && let Err(error) = self.start(step)
                {
                    return Some(Dialled { host: step.host, address: step.address, socket: Err(error) });
                }
                finished = self.wait_for_an_attempt(if self.waiting.is_empty() { Duration::MAX } else { HEAD_START });
            }
            if let Some(dialled) = finished.and_then(|position| self.finish(position)) {
                return Some(dialled);
            }
        }
        if !self.has_connected {
            self.hosts.iter().for_each(|host| resolver::forget(&host.host));
        }
        None
    }
}

impl Attempt<'_> {
    fn descriptor(&self) -> PollFd<'_> {
        match &self.work {
            Work::Lookup(lookup) => PollFd::new(lookup.descriptor(), PollFlags::POLLIN),
            Work::Connect(_, socket) => PollFd::new(socket.as_fd(), PollFlags::POLLOUT),
        }
    }
}

fn start_connecting(address: SocketAddr) -> io::Result<TcpStream> {
    let family = if address.is_ipv6() { AddressFamily::Inet6 } else { AddressFamily::Inet };
    let descriptor = socket::socket(family, SockType::Stream, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
    match socket::connect(descriptor.as_raw_fd(), &SockaddrStorage::from(address)) {
        Ok(()) | Err(Errno::EINPROGRESS) => Ok(descriptor.into()),
        Err(error) => Err(error.into()),
    }
}

fn finish_connecting(address: SocketAddr, socket: TcpStream) -> Result<TcpStream> {
    if let Some(error) = socket.take_error()? {
        return Err(error.into());
    }
    if socket.peer_addr().is_err() {
        note_silence(address);
        return Err(anyhow!("timed out before the connection opened"));
    }
    socket.set_nonblocking(false)?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use nix::sys::socket::{Backlog, listen};

    use super::*;

    fn url_of(listener: &TcpListener) -> BaseUrl {
        format!("https://{}", listener.local_addr().unwrap()).parse().unwrap()
    }

    fn dial(hosts: &[BaseUrl], rotation: usize) -> Dialler<'_> {
        Dialler::new(hosts, rotation, Deadline::after(Duration::from_secs(100)))
    }

    #[test]
    fn a_dead_address_is_overtaken_and_is_not_dialled_first_again() {
        let [dead, live] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        // Once its queue is full, the kernel drops further SYNs.
        listen(&dead, Backlog::new(0).unwrap()).unwrap();
        let _fills_the_queue = TcpStream::connect(dead.local_addr().unwrap()).unwrap();
        let hosts = [url_of(&dead), url_of(&live)];

        for is_dead_one_dialled in [true, false] {
            let mut dialler = dial(&hosts, 0);
            let first = dialler.next().unwrap();
            assert_eq!((first.host, first.socket.is_ok()), (&hosts[1], true));
            assert_eq!(!dialler.running.is_empty(), is_dead_one_dialled);
        }
    }

    #[test]
    fn every_host_has_an_outcome_and_the_rotation_says_which_comes_first() {
        let live = TcpListener::bind("127.0.0.1:0").unwrap();
        let hosts = ["https://127.0.0.1:9".parse().unwrap(), url_of(&live)];
        let connected = |rotation| dial(&hosts, rotation).map(|dialled| dialled.socket.is_ok()).collect::<Vec<_>>();
        assert_eq!([0, 1, 2].map(connected), [[false, true], [true, false], [false, true]]);
    }
}
