//! The sockets under ureq. Its own connector tries addresses one after another, so ours uses the [`Dialler`].

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use ureq::Error;
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport};

use super::dialler::{Dialler, note_silence};
use super::url::BaseUrl;
use crate::base::sync::lock;
use crate::base::time::Deadline;

/// Every call of ours has a deadline. This only keeps ureq's "never" from overflowing one.
const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);

/// Opens the sockets of one pool, whatever URL a request has.
#[derive(Clone, Debug)]
pub(super) struct Tcp {
    hosts: Vec<BaseUrl>,
    /// A socket that is open already, for the first request.
    opened: Arc<Mutex<Option<TcpStream>>>,
}

/// ureq resolves before every request, even one that reuses a connection. [`Tcp`] does so only when it connects.
#[derive(Debug)]
pub(super) struct NoResolver;

#[derive(Debug)]
struct Socket {
    stream: TcpStream,
    peer: SocketAddr,
    buffers: LazyBuffers,
}

impl Tcp {
    pub fn to(hosts: Vec<BaseUrl>) -> Self {
        Self { hosts, opened: Arc::default() }
    }

    pub fn starting_with(socket: TcpStream) -> Result<Self> {
        let peer = format!("https://{}", socket.peer_addr()?).parse()?;
        Ok(Self { hosts: vec![peer], opened: Arc::new(Mutex::new(Some(socket))) })
    }

    /// If no address answers, the error is that of the one that failed first.
    fn open(&self, deadline: Deadline) -> Result<TcpStream> {
        if let Some(socket) = lock(&self.opened).take() {
            return Ok(socket);
        }
        let mut first_error = None;
        for dialled in Dialler::new(&self.hosts, 0, deadline) {
            match dialled.socket {
                Ok(socket) => return Ok(socket),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        Err(first_error.unwrap_or_else(|| anyhow!("there is no address to connect to")))
    }
}

impl<In: Transport> Connector<In> for Tcp {
    type Out = Box<dyn Transport>;

    fn connect(&self, details: &ConnectionDetails, tunnel: Option<In>) -> Result<Option<Self::Out>, Error> {
        if let Some(tunnel) = tunnel {
            return Ok(Some(tunnel.boxed()));
        }
        let stream = self.open(deadline_of(details.timeout));
        let stream = stream.map_err(|error| Error::Other(format!("{error:#}").into()))?;
        let buffers = LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        Ok(Some(Box::new(Socket { peer: stream.peer_addr()?, stream, buffers })))
    }
}

impl Resolver for NoResolver {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, Error> {
        Ok(self.empty())
    }
}

impl Socket {
    /// A blocking socket reports its timeout as `WouldBlock`.
    fn explain(&self, error: io::Error, timeout: NextTimeout) -> Error {
        if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) {
            return error.into();
        }
        note_silence(self.peer);
        Error::Timeout(timeout.reason)
    }
}

impl Transport for Socket {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        let timeout = timeout.for_write();
        self.stream.set_write_timeout(socket_timeout(deadline_of(timeout)))?;
        self.stream.write_all(&self.buffers.output()[..amount]).map_err(|error| self.explain(error, timeout))
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        let timeout = timeout.for_read();
        let deadline = deadline_of(timeout);
        loop {
            self.stream.set_read_timeout(socket_timeout(deadline))?;
            match self.stream.read(self.buffers.input_append_buf()) {
                Ok(amount) => {
                    self.buffers.input_appended(amount);
                    return Ok(amount > 0);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(self.explain(error, timeout)),
            }
        }
    }

    /// An idle connection that has anything to read has been closed by the peer, or is about to be.
    fn is_open(&mut self) -> bool {
        recv(self.stream.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT) == Err(Errno::EAGAIN)
    }
}

fn deadline_of(timeout: NextTimeout) -> Deadline {
    Deadline::after(LONGEST_WAIT.min(*timeout.after))
}

/// A socket refuses a timeout of zero.
fn socket_timeout(deadline: Deadline) -> Option<Duration> {
    Some(deadline.left().max(Duration::from_millis(1)))
}
