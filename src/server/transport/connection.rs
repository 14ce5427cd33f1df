//! One accepted socket, from its first byte to its close.

use std::io::{ErrorKind, Read};
use std::net::{IpAddr, Shutdown, TcpStream};
use std::time::Duration;

use super::handler::{HangUp, Job, Service};
use super::http::Response;
use super::session::{Progress, Session};
use crate::base::time::Deadline;

/// How long a peer has for a step, and for how much of that it is safe from being evicted when
/// others need its room.
#[derive(Clone, Copy)]
struct Allowance {
    total: Duration,
    protected: Duration,
}

/// The handshake and the request together.
const TO_ASK: Allowance = Allowance { total: Duration::from_secs(10), protected: Duration::from_millis(300) };
/// A TPM chip or a metadata service can take seconds.
const TO_PROVE: Allowance = Allowance { total: Duration::from_secs(60), protected: Duration::from_secs(10) };
const TO_PROVE_IN_A_CROWD: Allowance = Allowance { protected: TO_ASK.protected, ..TO_PROVE };
const TO_READ_THE_ANSWER: Allowance = Allowance { total: Duration::from_secs(2), protected: Duration::ZERO };
/// What a worker may take beyond `--authorization-timeout` to say that it timed out.
pub const WORKER_SLACK: Duration = Duration::from_secs(5);

const RECORD_HEADER_BYTES: usize = 5;
const HANDSHAKE_RECORD: u8 = 22;
pub const SCRATCH_BYTES: usize = RECORD_HEADER_BYTES + (16 << 10);
const MAX_DISCARDED_BYTES: usize = 1 << 20;

pub struct Connection {
    socket: TcpStream,
    pub peer: IpAddr,
    stage: Stage,
    pub deadline: Deadline,
    pub protected_until: Deadline,
    /// The peer has closed its side.
    pub hung_up: bool,
}

enum Stage {
    /// Until the first record is whole it stays in the kernel, so a stalled socket costs no memory here.
    Silent,
    /// It has said hello, and waits for room.
    Queued,
    Talking(Box<Session>),
    Draining {
        discarded: usize,
    },
}

pub enum Outcome {
    Waiting,
    SaidHello,
    Challenged,
    Work(Box<dyn Job>, HangUp),
    HandshakeFailed(anyhow::Error),
    Closed,
}

impl Connection {
    pub fn new(socket: TcpStream, peer: IpAddr) -> Self {
        let (deadline, protected_until) = (Deadline::after(TO_ASK.total), Deadline::after(TO_ASK.protected));
        Self { socket, peer, stage: Stage::Silent, deadline, protected_until, hung_up: false }
    }

    pub fn has_session(&self) -> bool {
        matches!(self.stage, Stage::Talking(_))
    }

    pub fn is_silent(&self) -> bool {
        matches!(self.stage, Stage::Silent)
    }

    /// Whether it is the peer's turn, not ours.
    pub fn waits_on_peer(&self) -> bool {
        match &self.stage {
            Stage::Queued => false,
            Stage::Talking(session) => !session.is_working(),
            Stage::Silent | Stage::Draining { .. } => true,
        }
    }

    pub fn has_long_protection(&self) -> bool {
        self.waits_on_peer() && self.protected_until.left() > TO_ASK.protected
    }

    pub fn await_proof(&mut self, in_a_crowd: bool) {
        self.allow(if in_a_crowd { TO_PROVE_IN_A_CROWD } else { TO_PROVE });
    }

    pub fn start_session(&mut self, service: &Service) -> anyhow::Result<()> {
        self.stage = Stage::Talking(Session::new(service)?);
        self.allow(TO_ASK);
        Ok(())
    }

    pub fn answer(&mut self, response: &Response) {
        if let Stage::Talking(session) = &mut self.stage {
            session.answer(response);
            self.allow(TO_READ_THE_ANSWER);
        }
    }

    /// Goes as far as the socket allows.
    pub fn advance(&mut self, service: &Service, scratch: &mut [u8]) -> Outcome {
        loop {
            let session = match &mut self.stage {
                Stage::Silent => return self.peek_for_hello(scratch),
                Stage::Queued => return self.wait_unless_gone(),
                Stage::Draining { .. } => return self.discard(scratch),
                Stage::Talking(session) => session,
            };
            match session.advance(&mut self.socket, self.peer, service) {
                Progress::Blocked if session.is_working() => return self.wait_unless_gone(),
                Progress::Blocked => return Outcome::Waiting,
                Progress::Challenged => return Outcome::Challenged,
                Progress::Work(..) if self.hung_up => return Outcome::Closed,
                Progress::Work(job, hang_up) => {
                    self.deadline = Deadline::after(job.deadline().left() + WORKER_SLACK);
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
        // What is not a handshake goes to rustls at once, which says so.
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
        self.allow(TO_READ_THE_ANSWER);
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

    fn allow(&mut self, allowance: Allowance) {
        (self.deadline, self.protected_until) =
            (Deadline::after(allowance.total), Deadline::after(allowance.protected));
    }
}
