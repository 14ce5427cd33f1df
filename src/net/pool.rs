//! The connections that are kept open to one origin, and how they are given up when they go silent.
//!
//! After a failover, or when a NAT forgets its table, the old connections swallow every request and nothing says so.
//! They fail together, so the first timeout discards all of them.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ureq::config::Config;
use ureq::unversioned::transport::{ConnectProxyConnector, Connector};
use ureq::{Agent, Proxy};

use super::tcp::{NoResolver, Tcp};
use super::tls::{BUFFER_BYTES, Tls};
use crate::base::sync::lock;
use crate::base::time::Deadline;

/// A pooled connection that has not begun to answer after this long is taken for dead.
const POOLED_PATIENCE: Duration = Duration::from_secs(3);
/// How long we remember that the origin itself is slower than that. Asking it twice would only add to its load.
const REMEMBER_SLOWNESS_FOR: Duration = Duration::from_secs(30);
/// Enough for the server's threads that are likely to call at the same time.
const MAX_IDLE_CONNECTIONS: usize = 96;
const MAX_IDLE_AGE: Duration = Duration::from_secs(30);

pub(super) struct Pool {
    config: Config,
    pub tls: Tls,
    tcp: Tcp,
    current: Mutex<Option<Arc<Connections>>>,
    slow_until: Mutex<Option<Deadline>>,
}

/// The connections that were opened since the last timeout.
pub(super) struct Connections {
    pub agent: Agent,
    /// Until one has answered, none is in the pool.
    have_answered: AtomicBool,
    are_discarded: AtomicBool,
}

/// A body that discards the pool if it breaks off.
pub(super) struct Streamed<R>(pub R, pub Arc<Connections>);

impl Pool {
    /// With a `proxy`, the sockets of `tcp` must lead to that proxy.
    pub fn new(tcp: Tcp, proxy: Option<Proxy>, tls: Tls, is_https: bool) -> Self {
        // Under TLS, the socket's buffers only pass bytes on, so they can be small.
        let socket_buffer = if is_https { 4 << 10 } else { BUFFER_BYTES };
        let config = Agent::config_builder()
            .proxy(proxy)
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("node-authorizer/", env!("CARGO_PKG_VERSION")))
            .max_idle_connections(MAX_IDLE_CONNECTIONS)
            .max_idle_connections_per_host(MAX_IDLE_CONNECTIONS)
            .max_idle_age(MAX_IDLE_AGE)
            .max_response_header_size(BUFFER_BYTES)
            .input_buffer_size(socket_buffer)
            .output_buffer_size(socket_buffer)
            .build();
        Self { config, tls, tcp, current: Mutex::default(), slow_until: Mutex::default() }
    }

    pub fn proxy(&self) -> Option<&Proxy> {
        self.config.proxy()
    }

    pub fn connections(&self) -> Arc<Connections> {
        let mut current = lock(&self.current);
        current.take_if(|connections| connections.are_discarded.load(Relaxed));
        current.get_or_insert_with(|| self.start_afresh()).clone()
    }

    fn start_afresh(&self) -> Arc<Connections> {
        let connector = ().chain(ConnectProxyConnector::default()).chain(self.tcp.clone());
        let agent = Agent::with_parts(self.config.clone(), connector.chain(self.tls.clone()), NoResolver);
        Arc::new(Connections { agent, have_answered: false.into(), are_discarded: false.into() })
    }

    /// How long to wait for the start of an answer before asking again on a new connection.
    /// It is `None` when silence would say nothing about the connection.
    pub fn patience(&self) -> Option<Duration> {
        let is_slow = lock(&self.slow_until).is_some_and(|until| !until.passed());
        (self.connections().have_answered.load(Relaxed) && !is_slow).then_some(POOLED_PATIENCE)
    }

    pub fn note_answer(&self, connections: &Connections, took: Duration) {
        connections.have_answered.store(true, Relaxed);
        if took > POOLED_PATIENCE {
            *lock(&self.slow_until) = Some(Deadline::after(REMEMBER_SLOWNESS_FOR));
        }
    }
}

impl Connections {
    /// Calls that are under way keep their connections. Later ones open new ones.
    pub fn discard(&self) {
        self.are_discarded.store(true, Relaxed);
    }
}

impl<R: Read> Read for Streamed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect_err(|_| self.1.discard())
    }
}
