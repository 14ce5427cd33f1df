//! An HTTP client for one origin. It follows no redirect, and bounds time and size.

use std::io::{ErrorKind, Read};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use ureq::Body;
use ureq::http::{Request, Response};
use zeroize::Zeroizing;

use super::fault::{HandshakeFailed, TimedOut, TooLarge};
use super::pool::{Connections, Pool, Streamed};
use super::proxy::{self, ProxyRules};
use super::reply::Reply;
use super::tcp::Tcp;
use super::tls::{Tls, Trust};
use super::url::BaseUrl;
use crate::base::time::{Backoff, Deadline};
use crate::pki::{self, HostName};

const MAX_REPLY_BYTES: u64 = 1 << 20;
/// An attempt that hangs must leave time for another.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
/// A first attempt has this long to connect, so that an outage shows soon. Each further one gets as much again, so
/// that a slow link works too.
const FIRST_TIME_TO_CONNECT: Duration = Duration::from_secs(3);
const MAX_UNANSWERED_ATTEMPTS: u32 = 3;
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(2);

/// How to reach the origin.
pub enum Route<'a> {
    /// By `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.
    Environment,
    /// The same. Without a proxy, this second host is dialled too if the origin does not answer.
    EnvironmentOr(&'a BaseUrl),
    /// Never through a proxy.
    Direct,
    /// Through this proxy.
    Proxy(&'a str),
    /// To this host, whatever name the certificate must carry.
    Host(&'a BaseUrl),
    /// Over this socket and, once that has closed, to the same address again.
    Socket(TcpStream),
}

pub struct Http {
    base: BaseUrl,
    pool: Pool,
}

pub struct Call<'a> {
    http: &'a Http,
    method: &'a str,
    path: &'a str,
    headers: Vec<(&'a str, &'a str)>,
    body: &'a [u8],
    limit: u64,
}

/// The limits on time for one attempt.
#[derive(Clone, Copy)]
struct Limits {
    deadline: Deadline,
    to_connect: Option<Duration>,
    until_the_answer_starts: Option<Duration>,
    between_reads: Option<Duration>,
}

impl Limits {
    fn only(deadline: Deadline) -> Self {
        Self { deadline, to_connect: None, until_the_answer_starts: None, between_reads: None }
    }
}

impl Http {
    /// A service on this machine or its link, such as cloud metadata.
    pub fn local(base: BaseUrl) -> Result<Self> {
        Self::new(base, Trust::default(), Route::Direct)
    }

    pub fn new(base: BaseUrl, trust: Trust, route: Route) -> Result<Self> {
        let proxy = match route {
            Route::Environment | Route::EnvironmentOr(_) => ProxyRules::from_environment().proxy_for(&base)?,
            Route::Proxy(url) => Some(proxy::parse("the proxy URL", url)?),
            Route::Direct | Route::Host(_) | Route::Socket(_) => None,
        };
        let tcp = match (&proxy, route) {
            (Some(proxy), _) => Tcp::to(vec![BaseUrl::origin_of(proxy.uri())?]),
            (None, Route::EnvironmentOr(second)) => Tcp::to(vec![base.clone(), second.clone()]),
            (None, Route::Host(host)) => Tcp::to(vec![host.clone()]),
            (None, Route::Socket(socket)) => Tcp::starting_with(socket)?,
            (None, _) => Tcp::to(vec![base.clone()]),
        };
        Ok(Self { pool: Pool::new(tcp, proxy, Tls::new(trust)?, base.https), base })
    }

    /// The names and addresses in the certificates that the origin has presented so far. Wildcards stay as they are.
    pub fn peer_names(&self) -> Vec<HostName> {
        let mut names = Vec::new();
        for name in self.pool.tls.presented().iter().flat_map(pki::Certificate::host_names) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    /// The certificate that the origin presented last.
    pub fn peer_certificate(&self) -> Option<pki::Certificate> {
        self.pool.tls.presented().pop()
    }

    pub fn base(&self) -> &BaseUrl {
        &self.base
    }

    /// `path` starts with a slash, and its parts are already [encoded](super::encode).
    pub fn call<'a>(&'a self, method: &'a str, path: &'a str) -> Call<'a> {
        Call { http: self, method, path, headers: Vec::new(), body: &[], limit: MAX_REPLY_BYTES }
    }
}

impl<'a> Call<'a> {
    pub fn header(mut self, name: &'a str, value: &'a str) -> Self {
        self.headers.push((name, value));
        self
    }

    pub fn body(self, content_type: &'a str, body: &'a [u8]) -> Self {
        Self { body, ..self }.header("Content-Type", content_type)
    }

    /// The largest reply to accept, in place of 1 MiB.
    pub fn limit(self, limit: u64) -> Self {
        Self { limit, ..self }
    }

    /// Makes one attempt, and returns the reply whatever its status.
    pub fn once(&self, deadline: Deadline) -> Result<Reply> {
        self.attempt(Limits::only(deadline))
    }

    /// Retries 429 and 5xx, and requests that got no answer.
    pub fn send(&self, deadline: Deadline) -> Result<Reply> {
        self.send_retrying(deadline, &Reply::is_transient)
    }

    /// Retries with backoff while the deadline allows, honouring `Retry-After`, and returns the last
    /// outcome. A service that does not answer at all gets three attempts, so that an outage is
    /// reported at once and holds no thread.
    pub fn send_retrying(&self, deadline: Deadline, again: &dyn Fn(&Reply) -> bool) -> Result<Reply> {
        let mut backoff = Backoff::up_to(LONGEST_RETRY_PAUSE);
        let (mut unanswered, mut patience) = (0, self.http.pool.patience());
        loop {
            let outcome = self.attempt(Limits {
                to_connect: Some(FIRST_TIME_TO_CONNECT * (unanswered + 1)),
                until_the_answer_starts: patience.take(),
                ..Limits::only(deadline.within(ATTEMPT_TIMEOUT))
            });
            let asked = match &outcome {
                Ok(reply) if again(reply) => reply.retry_after(),
                Err(error) if unanswered + 1 < MAX_UNANSWERED_ATTEMPTS && !error.is::<TooLarge>() => {
                    unanswered += 1;
                    Duration::ZERO
                }
                _ => return outcome,
            };
            if !deadline.pause(backoff.next_pause_from(asked)) {
                return outcome;
            }
        }
    }

    /// The body of a 200 comes beside the reply, as it arrives and of any size. Reading it fails after `silence`
    /// without a byte. A reply with any other status is whole.
    pub fn stream(&self, deadline: Deadline, silence: Duration) -> Result<(Reply, Box<dyn Read>)> {
        let (mut connections, patience) = (self.http.pool.connections(), self.http.pool.patience());
        let limits = Limits {
            deadline,
            to_connect: Some(ATTEMPT_TIMEOUT),
            until_the_answer_starts: patience,
            between_reads: Some(silence),
        };
        let response = match self.start(&connections, limits) {
            Err(error) if patience.is_some() && error.is::<TimedOut>() && !deadline.passed() => {
                connections = self.http.pool.connections();
                self.start(&connections, Limits { until_the_answer_starts: None, ..limits })
            }
            outcome => outcome,
        }?;
        if response.status() != 200 {
            return Ok((self.finish(&connections, response)?, Box::new(std::io::empty())));
        }
        let (head, body) = response.into_parts();
        let reply = Reply { status: 200, headers: head.headers, body: Zeroizing::default() };
        Ok((reply, Box::new(Streamed(body.into_reader(), connections))))
    }

    fn attempt(&self, limits: Limits) -> Result<Reply> {
        let connections = self.http.pool.connections();
        let response = self.start(&connections, limits)?;
        self.finish(&connections, response)
    }

    fn start(&self, connections: &Connections, limits: Limits) -> Result<Response<Body>> {
        if limits.deadline.passed() {
            bail!("{}: no time was left to ask", self.http.base);
        }
        let mut request = Request::builder().method(self.method).uri(format!("{}{}", self.http.base, self.path));
        for (name, value) in &self.headers {
            request = request.header(*name, *value);
        }
        let request = request.body(self.body).context("cannot form the request")?;
        let (agent, started) = (&connections.agent, Instant::now());
        let request = agent
            .configure_request(request)
            .timeout_global(Some(limits.deadline.left()))
            .timeout_connect(limits.to_connect)
            .timeout_recv_response(limits.until_the_answer_starts)
            .timeout_per_read(limits.between_reads)
            .build();
        // Metadata services refuse a GET that has a Content-Length.
        let outcome = if self.method == "GET" { agent.run(request.map(drop)) } else { agent.run(request) };
        let response = outcome.map_err(|error| self.fail(connections, error))?;
        self.http.pool.note_answer(connections, started.elapsed());
        Ok(response)
    }

    fn finish(&self, connections: &Connections, response: Response<Body>) -> Result<Reply> {
        let (head, body) = response.into_parts();
        let body = body.into_with_config().limit(self.limit + 1).read_to_vec();
        let body = Zeroizing::new(body.map_err(|error| self.fail(connections, error))?);
        Ok(Reply { status: head.status.as_u16(), headers: head.headers, body })
    }

    /// Puts the error into a user's words, and discards the pool after a timeout.
    fn fail(&self, connections: &Connections, error: ureq::Error) -> anyhow::Error {
        let explained = match error {
            ureq::Error::Io(error) => match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(error) => pki::explain_to_client(error).context(HandshakeFailed),
                None if error.kind() == ErrorKind::UnexpectedEof => anyhow!("the connection closed before the answer"),
                None => anyhow!("{error}"),
            },
            ureq::Error::Timeout(_) => {
                connections.discard();
                anyhow!(TimedOut)
            }
            ureq::Error::BodyExceedsLimit(_) => anyhow!(TooLarge(self.limit)),
            ureq::Error::Other(error) => anyhow!("{error}"),
            error => anyhow!("{error}"),
        };
        match self.http.pool.proxy() {
            Some(proxy) => {
                explained.context(format!("{} through the proxy {}:{}", self.http.base, proxy.host(), proxy.port()))
            }
            None => explained.context(self.http.base.to_string()),
        }
    }
}
