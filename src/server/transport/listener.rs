//! One thread that does all socket I/O without ever waiting on a peer, and shares out the room.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use log::{debug, info};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::connection::{Connection, Outcome, SCRATCH_BYTES, WORKER_SLACK};
use super::handler::Service;
use super::handshake_log::HandshakeLog;
use super::socket;
use super::stop::Stop;
use super::workers::{ConnectionId, Workers};
use crate::base::sync::catch_panic;
use crate::base::time::Deadline;

/// Sessions are what takes memory. This leaves room for handshakes beside a full queue of work.
const MAX_SESSIONS: usize = 400;
/// While the workers are busy, a hello waits in the kernel, which costs less than a handshake that
/// ends in 503. It gets its answer before our client's three seconds for connecting are up.
const LONGEST_HOLD: Duration = Duration::from_secs(2);
/// Few at a time, so that the sessions under way finish first.
const HANDSHAKES_PER_TURN: usize = 8;
const ACCEPTS_PER_TURN: usize = 256;
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
const WAIT_FOR_ROOM_MILLISECONDS: u16 = 20;

const SOCKET: u64 = 0;
const STOP: u64 = 1;
const ANSWERS: u64 = 2;

pub struct Listener {
    service: Service,
    workers: Arc<Workers>,
    epoll: Epoll,
    /// `None` once we are stopping.
    socket: Option<TcpListener>,
    stop_by: Option<Deadline>,
    may_accept: bool,
    connections: BTreeMap<ConnectionId, Connection>,
    connection_limit: usize,
    last_id: u64,
    sessions: usize,
    /// Served newest first: under overload, the oldest would give up just as we answered it.
    hellos: VecDeque<(ConnectionId, Deadline)>,
    handshake_log: HandshakeLog,
    scratch: Vec<u8>,
}

impl Listener {
    pub fn new(socket: TcpListener, service: Service, workers: Arc<Workers>, stop: &Stop) -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, SOCKET))?;
        epoll.add(stop, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, STOP))?;
        epoll.add(&workers.answered, EpollEvent::new(EpollFlags::EPOLLIN, ANSWERS))?;
        Ok(Self {
            service,
            workers,
            epoll,
            socket: Some(socket),
            stop_by: None,
            may_accept: false,
            connections: BTreeMap::new(),
            connection_limit: socket::connection_limit()?,
            last_id: ANSWERS,
            sessions: 0,
            hellos: VecDeque::new(),
            handshake_log: HandshakeLog::default(),
            scratch: vec![0; SCRATCH_BYTES],
        })
    }

    /// Returns once a stop signal has come and the requests in flight are answered.
    pub fn run(mut self) -> Result<()> {
        let mut events = [EpollEvent::empty(); 256];
        let mut next_sweep = Deadline::after(SWEEP_INTERVAL);
        let mut busy = false;
        while !self.stop_by.is_some_and(|stop_by| self.connections.is_empty() || stop_by.passed()) {
            let count = match self.epoll.wait(&mut events, self.patience(busy)) {
                Err(Errno::EINTR) => 0,
                outcome => outcome?,
            };
            events[..count].iter().for_each(|event| self.dispatch(event));
            // With events still unread, a peer that has answered would look stalled.
            busy = count == events.len() || (self.accept() | self.start_sessions());
            if next_sweep.passed() {
                self.close_where(|connection| connection.deadline.passed());
                self.handshake_log.summarise();
                next_sweep = Deadline::after(SWEEP_INTERVAL);
            }
        }
        Ok(())
    }

    fn patience(&self, busy: bool) -> EpollTimeout {
        if self.may_accept || !self.hellos.is_empty() {
            if busy { EpollTimeout::ZERO } else { WAIT_FOR_ROOM_MILLISECONDS.into() }
        } else if self.connections.is_empty() && !self.handshake_log.is_open() {
            EpollTimeout::NONE
        } else {
            (SWEEP_INTERVAL.as_millis() as u16).into()
        }
    }

    fn dispatch(&mut self, event: &EpollEvent) {
        match event.data() {
            SOCKET => self.may_accept = self.socket.is_some(),
            STOP => self.start_stopping(),
            ANSWERS => {
                for (id, response) in self.workers.take_answers() {
                    self.connections.entry(id).and_modify(|connection| connection.answer(&response));
                    self.advance(id);
                }
            }
            id => {
                let hung_up =
                    event.events().intersects(EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLHUP | EpollFlags::EPOLLERR);
                self.connections.entry(ConnectionId(id)).and_modify(|connection| connection.hung_up |= hung_up);
                self.advance(ConnectionId(id));
            }
        }
    }

    fn start_stopping(&mut self) {
        info!("stopping, after the requests in flight");
        (self.socket, self.may_accept) = (None, false);
        self.stop_by.get_or_insert(Deadline::after(self.service.job_timeout + WORKER_SLACK));
        self.close_where(Connection::is_silent);
    }

    /// Returns whether it accepted any.
    fn accept(&mut self) -> bool {
        let first_id = self.last_id;
        for _ in 0..ACCEPTS_PER_TURN {
            if !self.may_accept || (self.connections.len() >= self.connection_limit && !self.evict(|_| true)) {
                break;
            }
            let Some(listening) = &self.socket else { break };
            match listening.accept() {
                Ok((socket, peer)) => {
                    self.last_id += 1;
                    let flags =
                        EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLET;
                    if socket.set_nonblocking(true).is_ok()
                        && self.epoll.add(&socket, EpollEvent::new(flags, self.last_id)).is_ok()
                    {
                        self.connections
                            .insert(ConnectionId(self.last_id), Connection::new(socket, peer.ip().to_canonical()));
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.may_accept = false,
                Err(error) => {
                    debug!("cannot accept a connection: {error}");
                    if matches!(error.raw_os_error().map(Errno::from_raw), Some(Errno::EMFILE | Errno::ENFILE)) {
                        self.evict(|_| true);
                    }
                    break;
                }
            }
        }
        self.last_id != first_id
    }

    /// Returns whether it started any.
    fn start_sessions(&mut self) -> bool {
        let (mut started, holding) = (0, self.workers.are_busy());
        while started < HANDSHAKES_PER_TURN
            && let Some(&(id, held_until)) = if holding { self.hellos.front() } else { self.hellos.back() }
            && (!holding || held_until.passed())
        {
            if self.connections.contains_key(&id)
                && self.sessions >= MAX_SESSIONS
                && !self.evict(Connection::has_session)
            {
                break;
            }
            _ = if holding { self.hellos.pop_front() } else { self.hellos.pop_back() };
            if self.connections.get_mut(&id).is_some_and(|connection| connection.start_session(&self.service).is_ok()) {
                self.sessions += 1;
                started += 1;
                self.advance(id);
            }
        }
        started > 0
    }

    fn advance(&mut self, id: ConnectionId) {
        while let Some(connection) = self.connections.get_mut(&id) {
            let had_session = connection.has_session();
            let outcome =
                catch_panic(|| connection.advance(&self.service, &mut self.scratch)).unwrap_or(Outcome::Closed);
            self.sessions -= usize::from(had_session && !connection.has_session());
            match outcome {
                Outcome::Waiting => return,
                Outcome::SaidHello => return self.hellos.push_back((id, Deadline::after(LONGEST_HOLD))),
                Outcome::Closed => return self.close(id),
                Outcome::Challenged => self.await_proof(id),
                Outcome::Work(job, hang_up) => match self.workers.submit(id, job, hang_up) {
                    Ok(()) => return,
                    Err(job) => connection.answer(&job.turn_away()),
                },
                Outcome::HandshakeFailed(cause) => {
                    (self.service.on_failed_handshake)();
                    self.handshake_log.record(connection.peer, &cause);
                }
            }
        }
    }

    /// Half of the sessions may be slow to prove, so that slow machines finish and stalled ones keep nobody out.
    fn await_proof(&mut self, id: ConnectionId) {
        let protected = || self.connections.values().filter(|connection| connection.has_long_protection()).count();
        let in_a_crowd = self.sessions > MAX_SESSIONS / 2 && protected() >= MAX_SESSIONS / 2;
        self.connections.entry(id).and_modify(|connection| connection.await_proof(in_a_crowd));
    }

    /// Closes the connection that has kept us waiting longest past its protection, if there is one.
    fn evict(&mut self, frees_room: fn(&Connection) -> bool) -> bool {
        let stalled =
            self.connections.iter().filter(|(_, connection)| connection.waits_on_peer() && frees_room(connection));
        let stalest = stalled.map(|(id, connection)| (connection.protected_until, *id)).min();
        stalest.filter(|(protected_until, _)| protected_until.passed()).map(|(_, id)| self.close(id)).is_some()
    }

    fn close(&mut self, id: ConnectionId) {
        self.sessions -= usize::from(self.connections.remove(&id).is_some_and(|connection| connection.has_session()));
    }

    fn close_where(&mut self, condition: fn(&Connection) -> bool) {
        self.connections.retain(|_, connection| !condition(connection));
        self.hellos.retain(|(id, _)| self.connections.contains_key(id));
        self.sessions = self.connections.values().filter(|connection| connection.has_session()).count();
    }
}
