//! One thread that does all socket I/O without ever waiting on a peer, and shares out the connections and
//! sessions that the server has room for.
//!
//! A connection first costs only a descriptor. Once its TLS hello is whole, it queues for a session, which costs
//! memory. Both are limited, and [`room`] decides who has to give way.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind;
use std::net::{IpAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use log::{debug, info};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use super::connection::{Connection, Outcome, SCRATCH_BYTES, WORKER_SLACK};
use super::flood_log::FloodLog;
use super::handler::Handler;
use super::inbox::{Answerer, ConnectionId, Inbox};
use super::room::{self, Holdings, Stalled};
use super::socket;
use crate::base::sync::catch_panic;
use crate::base::time::Deadline;

/// Sessions are what takes memory. This leaves room for handshakes beside a full queue of work.
const MAX_SESSIONS: usize = 400;
/// While the workers are busy, a TLS hello is left unread for up to this long, which costs less than a handshake that
/// ends in 503. Released clients give up after three seconds.
const LONGEST_HOLD: Duration = Duration::from_secs(2);
/// Only a few start in each turn of the loop, so that the sessions under way finish first.
const HANDSHAKES_PER_TURN: usize = 8;
const ACCEPTS_PER_TURN: usize = 256;
const SWEEP_INTERVAL: Duration = Duration::from_millis(500);
const WAIT_FOR_ROOM_MILLISECONDS: u16 = 20;

// What epoll reports for the descriptors that are no connection. The ids of connections start above these.
const SOCKET: u64 = 0;
const INBOX: u64 = 1;

pub struct Listener {
    handler: Box<dyn Handler>,
    inbox: Arc<Inbox>,
    epoll: Epoll,
    /// `None` once we are stopping.
    socket: Option<TcpListener>,
    stop_by: Option<Deadline>,
    /// The kernel may have connections that we have not accepted yet.
    may_accept: bool,
    connections: BTreeMap<ConnectionId, Connection>,
    connection_limit: usize,
    last_id: u64,
    sessions: Holdings,
    /// The connections that wait for a session, oldest first.
    hellos: VecDeque<Hello>,
    failed_handshakes: FloodLog,
    evictions: FloodLog,
    scratch: Vec<u8>,
}

struct Hello {
    id: ConnectionId,
    peer: IpAddr,
    held_until: Deadline,
}

impl Listener {
    pub fn new(socket: TcpListener, handler: Box<dyn Handler>, inbox: Arc<Inbox>) -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, SOCKET))?;
        epoll.add(&inbox.wake_up, EpollEvent::new(EpollFlags::EPOLLIN, INBOX))?;
        Ok(Self {
            handler,
            inbox,
            epoll,
            socket: Some(socket),
            stop_by: None,
            may_accept: false,
            connections: BTreeMap::new(),
            connection_limit: socket::connection_limit()?,
            last_id: INBOX,
            sessions: Holdings::default(),
            hellos: VecDeque::new(),
            failed_handshakes: FloodLog::new("handshakes failed", 10),
            evictions: FloodLog::new("connections were closed to make room", 1),
            scratch: vec![0; SCRATCH_BYTES],
        })
    }

    /// Returns once a stop signal has come and the requests in flight are answered.
    pub fn run(mut self) -> Result<()> {
        let mut events = [EpollEvent::empty(); 256];
        let mut next_sweep = Deadline::after(SWEEP_INTERVAL);
        let mut busy = false;
        while !self.stop_by.is_some_and(|stop_by| self.connections.is_empty() || stop_by.passed()) {
            let count = match self.epoll.wait(&mut events, self.poll_timeout(busy)) {
                Err(Errno::EINTR) => 0,
                outcome => outcome?,
            };
            events[..count].iter().for_each(|event| self.dispatch(event));
            // Room is made only once every event is read. Until then, a peer that has answered would look stalled.
            busy = count == events.len();
            if !busy {
                let has_accepted = self.accept();
                let has_started_sessions = self.start_sessions();
                busy = has_accepted || has_started_sessions;
            }
            if next_sweep.passed() {
                self.close_where(|connection| connection.deadline.passed());
                self.failed_handshakes.summarise();
                self.evictions.summarise();
                next_sweep = Deadline::after(SWEEP_INTERVAL);
            }
        }
        Ok(())
    }

    /// How long to wait for events. `busy` says that the last turn got something done, so the next may too.
    fn poll_timeout(&self, busy: bool) -> EpollTimeout {
        if self.may_accept || !self.hellos.is_empty() {
            if busy { EpollTimeout::ZERO } else { WAIT_FOR_ROOM_MILLISECONDS.into() }
        } else if self.connections.is_empty() && !self.failed_handshakes.is_open() && !self.evictions.is_open() {
            EpollTimeout::NONE
        } else {
            (SWEEP_INTERVAL.as_millis() as u16).into()
        }
    }

    fn dispatch(&mut self, event: &EpollEvent) {
        match event.data() {
            SOCKET => self.may_accept = self.socket.is_some(),
            INBOX => {
                for (id, response) in self.inbox.take_answers() {
                    self.connections.entry(id).and_modify(|connection| connection.answer(&response));
                    self.advance(id);
                }
                if self.inbox.must_stop() && self.stop_by.is_none() {
                    self.start_stopping();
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
        // Dropping the socket closes it.
        self.socket = None;
        self.may_accept = false;
        self.stop_by = Some(Deadline::after(self.handler.timeout() + WORKER_SLACK));
        self.close_where(Connection::is_silent);
    }

    /// Returns whether it accepted any.
    fn accept(&mut self) -> bool {
        let first_id = self.last_id;
        let mut evictable = None;
        for _ in 0..ACCEPTS_PER_TURN {
            if !self.may_accept {
                break;
            }
            if self.connections.len() >= self.connection_limit {
                let has_made_room = self.evict(&mut evictable, |_| true);
                if !has_made_room {
                    break;
                }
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
                        self.evict(&mut evictable, |_| true);
                    }
                    break;
                }
            }
        }
        self.last_id != first_id
    }

    /// Returns whether it started any.
    fn start_sessions(&mut self) -> bool {
        let mut started = 0;
        let mut evictable = None;
        let workers_are_busy = self.handler.is_busy();
        while started < HANDSHAKES_PER_TURN
            && let Some(position) = self.next_hello(workers_are_busy)
        {
            let Hello { id, peer, .. } = self.hellos[position];
            let needs_room = self.connections.contains_key(&id) && self.sessions.total() >= MAX_SESSIONS;
            if needs_room && !self.evict(&mut evictable, Connection::has_session) {
                break;
            }
            self.hellos.remove(position);
            let Some(connection) = self.connections.get_mut(&id) else { continue };
            if connection.start_session(&*self.handler).is_ok() {
                self.sessions.add(peer);
                started += 1;
                self.advance(id);
            }
        }
        started > 0
    }

    /// The position of the hello whose turn it is.
    fn next_hello(&self, workers_are_busy: bool) -> Option<usize> {
        let due = self.hellos.partition_point(|hello| !workers_are_busy || hello.held_until.passed());
        room::next_to_admit(self.hellos.range(..due).map(|hello| hello.peer), &self.sessions)
    }

    fn advance(&mut self, id: ConnectionId) {
        while let Some(connection) = self.connections.get_mut(&id) {
            let had_session = connection.has_session();
            let outcome =
                catch_panic(|| connection.advance(&*self.handler, &mut self.scratch)).unwrap_or(Outcome::Closed);
            let peer = connection.peer;
            if had_session && !connection.has_session() {
                self.sessions.remove(peer);
            }
            match outcome {
                Outcome::Waiting => return,
                Outcome::SaidHello => {
                    return self.hellos.push_back(Hello { id, peer, held_until: Deadline::after(LONGEST_HOLD) });
                }
                Outcome::Closed => return self.close(id),
                Outcome::Work(job, has_hung_up) => {
                    return job(Answerer { inbox: self.inbox.clone(), connection: id, has_hung_up });
                }
                Outcome::HandshakeFailed(cause) => {
                    self.handler.note_failed_handshake();
                    self.failed_handshakes.record(format!("TLS handshake with {peer} failed: {cause:#}"));
                }
            }
        }
    }

    /// Closes one connection that `frees_room`, if any has to give way. The order is worked out at the first call
    /// and kept in `evictable`, because that is too costly to do for each connection in a flood.
    fn evict(&mut self, evictable: &mut Option<Vec<Stalled>>, frees_room: fn(&Connection) -> bool) -> bool {
        let evictable = evictable.get_or_insert_with(|| {
            let stalled = self.connections.iter().filter(|(_, it)| it.waits_on_peer() && frees_room(it));
            room::evictable(stalled.map(|(id, it)| Stalled::new(*id, it.peer, it.since, it.grace.passed())).collect())
        });
        let Some(Stalled { id, peer, held_by_peer, .. }) = evictable.pop() else { return false };
        self.evictions
            .record(format!("out of room: closed a connection from {peer}, which has {held_by_peer} stalled"));
        self.close(id);
        true
    }

    fn close(&mut self, id: ConnectionId) {
        if let Some(connection) = self.connections.remove(&id).filter(Connection::has_session) {
            self.sessions.remove(connection.peer);
        }
    }

    fn close_where(&mut self, condition: fn(&Connection) -> bool) {
        let ids: Vec<_> = self.connections.iter().filter(|(_, it)| condition(it)).map(|(id, _)| *id).collect();
        ids.into_iter().for_each(|id| self.close(id));
        self.hellos.retain(|hello| self.connections.contains_key(&hello.id));
    }
}
