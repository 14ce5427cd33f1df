//! What the transport needs from the rest of the server.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustls::ServerConfig;
use zeroize::Zeroizing;

use super::http::{Request, Response};
use crate::base::time::Deadline;
use crate::protocol::Refusal;

pub struct Service {
    pub handler: Box<dyn Handler>,
    /// Asked for each new session, because certificates change while the server runs.
    pub tls: Box<dyn Fn() -> Arc<ServerConfig>>,
    pub on_failed_handshake: Box<dyn Fn()>,
    /// The time that a job is given, which is also how long stopping waits for the jobs in flight.
    pub job_timeout: Duration,
}

/// It runs on the one thread that serves every socket, so it must never wait.
pub trait Handler {
    fn handle(&self, request: Request, peer: Peer) -> Step;

    /// The answer to bytes that are no request, or are over a limit.
    fn reject(&self, peer: IpAddr, refusal: &Refusal) -> Response;
}

/// What a connection knows of the other side.
pub struct Peer<'a> {
    pub address: IpAddr,
    /// In DER. The handshake has shown that it is from a trusted CA, and that the peer holds its key.
    pub certificate: Option<&'a [u8]>,
    /// What the handler left with this connection at its previous request.
    pub kept: Option<Zeroizing<Vec<u8>>>,
}

pub enum Step {
    /// Answer, and close the connection.
    Answer(Response),
    /// Answer, and keep these bytes for the connection's next request.
    Challenge(Response, Zeroizing<Vec<u8>>),
    Work(Box<dyn Job>),
}

/// The part of a request that has to wait for other services, and so runs on a worker.
pub trait Job: Send {
    fn deadline(&self) -> Deadline;

    fn run(self: Box<Self>, hang_up: &HangUp) -> Response;

    /// The answer when there is no room for the job.
    fn turn_away(self: Box<Self>) -> Response;
}

/// Tells a job that nobody is waiting for its answer any more.
#[derive(Clone, Default)]
pub struct HangUp(Arc<AtomicBool>);

impl HangUp {
    pub fn has_happened(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub(super) fn announce(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
