//! One TLS session: bytes in, requests out, and answers back. It never waits.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow};
use rustls::ServerConnection;
use zeroize::Zeroizing;

use super::handler::{Handler, Job, Peer, Step};
use super::http::{self, Parsed, Response};
use crate::pki::explain_to_server;

/// Room for a long chain of RSA certificates. rustls alone would buffer 64 KiB for each stranger.
const MAX_HANDSHAKE_BYTES: usize = 32 << 10;
/// This is more than three requests of the largest size. It stops a peer that sends empty records for ever.
const MAX_SESSION_BYTES: usize = 256 << 10;

pub struct Session {
    tls: ServerConnection,
    plaintext: Zeroizing<Vec<u8>>,
    received: usize,
    sent_continue: bool,
    has_had_a_request: bool,
    /// What the handler left for this connection's next request.
    challenge: Option<Zeroizing<Vec<u8>>>,
    phase: Phase,
}

enum Phase {
    Reading,
    /// Another thread has the request. The flag tells it that nobody is waiting for its answer any more.
    Working(Arc<AtomicBool>),
    /// The last answer is on its way. The peer may still be sending.
    Ending {
        unread_input: bool,
    },
}

pub enum Progress {
    Blocked,
    Challenged,
    Work(Job, Arc<AtomicBool>),
    /// The last answer is sent. Unread input has to be drained, because closing would reset the connection and
    /// could lose that answer.
    Done {
        unread_input: bool,
    },
    HandshakeFailed(anyhow::Error),
}

impl Session {
    pub fn new(handler: &dyn Handler) -> Result<Box<Self>> {
        let mut tls = ServerConnection::new(handler.tls_config())?;
        // Our own answers are the only thing that is buffered, and they are small.
        tls.set_buffer_limit(None);
        let plaintext = Zeroizing::default();
        Ok(Box::new(Self {
            tls,
            plaintext,
            received: 0,
            sent_continue: false,
            has_had_a_request: false,
            challenge: None,
            phase: Phase::Reading,
        }))
    }

    pub fn is_working(&self) -> bool {
        matches!(self.phase, Phase::Working(_))
    }

    /// Reads and writes until the socket would block or something happens. Call it again after `Challenged`.
    pub fn advance(&mut self, socket: &mut TcpStream, peer: IpAddr, handler: &dyn Handler) -> Progress {
        match self.exchange(socket, peer, handler) {
            Ok(progress) => progress,
            Err(error) if error.kind() == ErrorKind::WouldBlock => Progress::Blocked,
            Err(error) if self.tls.is_handshaking() => Progress::HandshakeFailed(anyhow!("{error}")),
            Err(_) => Progress::Done { unread_input: false },
        }
    }

    fn exchange(&mut self, socket: &mut TcpStream, peer: IpAddr, handler: &dyn Handler) -> io::Result<Progress> {
        loop {
            while self.tls.wants_write() {
                self.tls.write_tls(socket)?;
            }
            match self.phase {
                Phase::Working(_) => return Ok(Progress::Blocked),
                Phase::Ending { unread_input } => return Ok(Progress::Done { unread_input }),
                Phase::Reading => {}
            }
            match http::parse(&self.plaintext) {
                Ok(Parsed::Complete { request, length }) => {
                    self.plaintext = self.plaintext[length..].to_vec().into();
                    self.sent_continue = false;
                    if let Some(progress) = self.serve(request, peer, handler) {
                        return Ok(progress);
                    }
                }
                Ok(Parsed::Incomplete { expects_continue: true }) if !self.sent_continue => {
                    self.sent_continue = true;
                    self.tls.writer().write_all(http::CONTINUE)?;
                }
                Ok(Parsed::Incomplete { .. }) => {
                    if let Err(cause) = self.receive(socket)? {
                        // The alert is how the peer learns the cause.
                        let _ = self.tls.write_tls(socket);
                        let is_handshaking = self.tls.is_handshaking();
                        return Ok(if is_handshaking {
                            Progress::HandshakeFailed(cause)
                        } else {
                            Progress::Done { unread_input: true }
                        });
                    }
                }
                Err(refusal) => {
                    self.answer(&handler.reject(peer, &refusal));
                    self.phase = Phase::Ending { unread_input: true };
                }
            }
        }
    }

    /// The outer error is the socket's, and the inner one is a failure of TLS.
    fn receive(&mut self, socket: &mut TcpStream) -> io::Result<Result<()>> {
        let count = self.tls.read_tls(socket)?;
        if count == 0 {
            return Err(io::Error::other("the client hung up"));
        }
        self.received += count;
        let limit = if self.tls.is_handshaking() { MAX_HANDSHAKE_BYTES } else { MAX_SESSION_BYTES };
        if self.received > limit {
            return Err(io::Error::other(format!("the client sent over {limit} bytes")));
        }
        let decrypted = match self.tls.process_new_packets() {
            Ok(state) => state.plaintext_bytes_to_read(),
            Err(error) => return Ok(Err(explain_to_server(&error))),
        };
        let start = self.plaintext.len();
        self.plaintext.resize(start + decrypted, 0);
        self.tls.reader().read_exact(&mut self.plaintext[start..]).map(Ok)
    }

    fn serve(&mut self, request: http::Request, address: IpAddr, handler: &dyn Handler) -> Option<Progress> {
        let certificate = self.tls.peer_certificates().and_then(<[_]>::first).map(|leaf| &**leaf);
        let peer =
            Peer { address, certificate, is_first_request: !self.has_had_a_request, kept: self.challenge.take() };
        self.has_had_a_request = true;
        match handler.handle(request, peer) {
            Step::Answer(response) => {
                self.answer(&response);
                None
            }
            Step::Challenge(response, kept) => {
                self.challenge = Some(kept);
                self.answer(&Response { keeps_connection: true, ..response });
                Some(Progress::Challenged)
            }
            Step::Work(job) => {
                let hang_up = Arc::<AtomicBool>::default();
                self.phase = Phase::Working(hang_up.clone());
                Some(Progress::Work(job, hang_up))
            }
        }
    }

    /// Queues an answer, which is the session's last unless it keeps the connection.
    pub fn answer(&mut self, response: &Response) {
        let _ = self.tls.writer().write_all(&response.to_bytes());
        if response.keeps_connection {
            self.phase = Phase::Reading;
            return;
        }
        self.tls.send_close_notify();
        self.phase = Phase::Ending { unread_input: !self.plaintext.is_empty() };
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Phase::Working(hang_up) = &self.phase {
            hang_up.store(true, Ordering::Relaxed);
        }
    }
}
