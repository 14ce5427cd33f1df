//! One accepted socket, from its first byte to its close.

use std::io::{ErrorKind, Read};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use super::handler::{Handler, Job};
use super::http::Response;
use super::session::{Progress, Session};
use crate::base::time::Deadline;

/// How long a peer has for its TLS hello, and again for the rest of the handshake and its request. On a slow link
/// that loses packets, TCP can take seconds for each. A peer that stalls gives way earlier if room runs out.
const TIME_TO_ASK: Duration = Duration::from_secs(30);
/// How long a peer has for a further request. Meanwhile it tries the API server, or has its TPM make a proof.
const TIME_TO_ASK_AGAIN: Duration = Duration::from_secs(60);
const TIME_TO_READ_THE_ANSWER: Duration = Duration::from_secs(10);
/// A connection is never closed to make room until we have waited this long for its peer.
const GRACE: Duration = Duration::from_millis(300);
/// How long past its deadline a job may take to say that it timed out.
pub const WORKER_SLACK: Duration = Duration::from_secs(5);

const RECORD_HEADER_BYTES: usize = 5;
const HANDSHAKE_RECORD: u8 = 22;
pub const SCRATCH_BYTES: usize = RECORD_HEADER_BYTES + (16 << 10);
const MAX_DISCARDED_BYTES: usize = 1 << 20;

pub struct Connection {
    socket: TcpStream,
    pub peer: IpAddr,
    stage: Stage,
    /// When it was accepted or, once it has a session, when that started.
    pub since: Instant,
    /// It is closed if it is still at the same step by then.
    pub deadline: Deadline,
    pub grace: Deadline,
    /// The peer has closed its side.
    pub hung_up: bool,
}

enum Stage {
    /// Until the first record is whole it stays in the kernel, so a stalled socket costs no memory here.
    Silent,
    /// It has said hello, and waits for room.
    Queued,
    Talking(Box<Session>),
    /// Our side is closed. What the peer still sends is thrown away, so that it gets to read our last words.
    Draining {
        discarded: usize,
    },
}

pub enum Outcome {
    Waiting,
    SaidHello,
    Work(Job, Arc<AtomicBool>),
    HandshakeFailed(anyhow::Error),
    Closed,
}

impl Connection {
    pub fn new(socket: TcpStream, peer: IpAddr) -> Self {
        let (deadline, grace) = (Deadline::after(TIME_TO_ASK), Deadline::after(GRACE));
        Self { socket, peer, stage: Stage::Silent, since: Instant::now(), deadline, grace, hung_up: false }
    }

    pub fn has_session(&self) -> bool {
        matches!(self.stage, Stage::Talking(_))
    }

    pub fn is_silent(&self) -> bool {
        matches!(self.stage, Stage::Silent)
    }

    /// Whether we are waiting for the peer, and not the peer for us.
    pub fn waits_on_peer(&self) -> bool {
        match &self.stage {
            Stage::Queued => false,
            Stage::Talking(session) => !session.is_working(),
            Stage::Silent | Stage::Draining { .. } => true,
        }
    }

    pub fn start_session(&mut self, handler: &dyn Handler) -> anyhow::Result<()> {
        self.stage = Stage::Talking(Session::new(handler)?);
        self.since = Instant::now();
        self.wait_for_peer(TIME_TO_ASK);
        Ok(())
    }

    pub fn answer(&mut self, response: &Response) {
        if let Stage::Talking(session) = &mut self.stage {
            session.answer(response);
            self.wait_for_peer(if response.keeps_connection { TIME_TO_ASK_AGAIN } else { TIME_TO_READ_THE_ANSWER });
        }
    }

    /// Reads and writes until the socket would block, or until the listener has to act.
    pub fn advance(&mut self, handler: &dyn Handler, scratch: &mut [u8]) -> Outcome {
        loop {
            let session = match &mut self.stage {
                Stage::Silent => return self.peek_for_hello(scratch),
                Stage::Queued => return self.wait_unless_gone(),
                Stage::Draining { .. } => return self.discard(scratch),
                Stage::Talking(session) => session,
            };
            match session.advance(&mut self.socket, self.peer, handler) {
                Progress::Blocked if session.is_working() => return self.wait_unless_gone(),
                Progress::Blocked => return Outcome::Waiting,
                Progress::Challenged => self.wait_for_peer(TIME_TO_ASK_AGAIN),
                Progress::Work(..) if self.hung_up => return Outcome::Closed,
                Progress::Work(job, hang_up) => {
                    self.deadline = Deadline::after(handler.timeout() + WORKER_SLACK);
                    return Outcome::Work(job, hang_up);
                }
                Progress::Done { unread_input: false } => return Outcome::Closed,
                Progress::Done { unread_input: true } => self.start_draining(),
                Progress::HandshakeFailed(cause) => {
                    self.start_draining();
                    return Outcome::HandshakeFailed(cause);
                }
            }
        }
    }

    fn peek_for_hello(&mut self, scratch: &mut [u8]) -> Outcome {
        let seen = match self.socket.peek(scratch) {
            Ok(count) => &scratch[..count],
            Err(error) if error.kind() == ErrorKind::WouldBlock => &[],
            Err(_) => return Outcome::Closed,
        };
        // Bytes that are no TLS handshake go to rustls at once, so that it can name the fault.
        let is_whole = match *seen {
            [HANDSHAKE_RECORD, _, _, high, low, ..] => {
                seen.len() >= SCRATCH_BYTES.min(RECORD_HEADER_BYTES + usize::from(u16::from_be_bytes([high, low])))
            }
            [] | [HANDSHAKE_RECORD, ..] => false,
            _ => true,
        };
        if !is_whole || self.hung_up {
            return self.wait_unless_gone();
        }
        self.stage = Stage::Queued;
        Outcome::SaidHello
    }

    fn wait_unless_gone(&self) -> Outcome {
        if self.hung_up { Outcome::Closed } else { Outcome::Waiting }
    }

    fn start_draining(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Write);
        self.stage = Stage::Draining { discarded: 0 };
        self.wait_for_peer(TIME_TO_READ_THE_ANSWER);
    }

    fn discard(&mut self, scratch: &mut [u8]) -> Outcome {
        while let Stage::Draining { discarded } = &mut self.stage
            && *discarded < MAX_DISCARDED_BYTES
        {
            match self.socket.read(scratch) {
                Ok(count @ 1..) => *discarded += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                _ => return Outcome::Closed,
            }
        }
        self.wait_unless_gone()
    }

    /// From now on we wait for the peer, for this long at most.
    fn wait_for_peer(&mut self, time: Duration) {
        self.deadline = Deadline::after(time);
        self.grace = Deadline::after(GRACE);
    }
}
