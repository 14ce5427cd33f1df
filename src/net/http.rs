//! An HTTP client for one origin. It follows no redirect, and bounds time and size.

use std::io::{ErrorKind, Read};
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use ureq::http::{Request, Response};
use ureq::unversioned::transport::{ConnectProxyConnector, Connector, TcpConnector};
use ureq::{Agent, Body};
use zeroize::Zeroizing;

use super::resolver::Dial;
use super::tls::{BUFFER_BYTES, Tls, Trust};
use super::{BaseUrl, HandshakeFailed, ProxyRules, Reply, TimedOut, TooLarge, proxy};
use crate::base::time::{Backoff, Deadline};
use crate::pki;

const MAX_REPLY_BYTES: u64 = 1 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Short enough that a connection which died silently leaves time to try another.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(2);
const MAX_IDLE_CONNECTIONS: usize = 32;

/// How to reach the origin.
pub enum Route<'a> {
    /// By `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`.
    Environment,
    /// Never through a proxy.
    Direct,
    /// Through this proxy.
    Proxy(&'a str),
    /// To this host, whatever name the certificate must carry.
    Host(&'a BaseUrl),
    /// To this address only.
    Address(SocketAddr),
}

pub struct Http {
    base: BaseUrl,
    agent: Agent,
}

pub struct Call<'a> {
    http: &'a Http,
    method: &'a str,
    path: &'a str,
    headers: Vec<(&'a str, &'a str)>,
    body: &'a [u8],
    limit: u64,
}

impl Http {
    /// A public service, such as a cloud's API.
    pub fn public(base: BaseUrl) -> Result<Self> {
        Self::new(base, Trust::default(), Route::Environment)
    }

    /// A service on this machine or its link, such as cloud metadata.
    pub fn local(base: BaseUrl) -> Result<Self> {
        Self::new(base, Trust::default(), Route::Direct)
    }

    pub fn new(base: BaseUrl, trust: Trust, route: Route) -> Result<Self> {
        let (proxy, target) = match route {
            Route::Environment => (ProxyRules::from_environment().proxy_for(&base)?, base.clone()),
            Route::Direct => (None, base.clone()),
            Route::Proxy(url) => (Some(proxy::parse("the proxy URL", url)?), base.clone()),
            Route::Host(host) => (None, host.clone()),
            Route::Address(address) => (None, format!("https://{address}").parse()?),
        };
        let dialled = proxy.as_ref().map_or(Ok(target), |proxy| BaseUrl::origin_of(proxy.uri()))?;
        // Under TLS, the socket's buffers only pass bytes on.
        let socket_buffer = if base.https { 4 << 10 } else { BUFFER_BYTES };
        let config = Agent::config_builder()
            .proxy(proxy)
            .http_status_as_error(false)
            .max_redirects(0)
            .user_agent(concat!("node-authorizer/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .max_idle_connections(MAX_IDLE_CONNECTIONS)
            .max_idle_connections_per_host(MAX_IDLE_CONNECTIONS)
            .max_idle_age(Duration::from_secs(30))
            .max_response_header_size(BUFFER_BYTES)
            .input_buffer_size(socket_buffer)
            .output_buffer_size(socket_buffer)
            .build();
        let connector =
            ().chain(ConnectProxyConnector::default()).chain(TcpConnector::default()).chain(Tls::new(trust)?);
        Ok(Self { base, agent: Agent::with_parts(config, connector, Dial::to(dialled)) })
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

    /// One attempt. Any status is a reply.
    pub fn once(&self, deadline: Deadline) -> Result<Reply> {
        let response = self.start(deadline, None)?;
        self.finish(response)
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
        let mut unanswered = 0;
        loop {
            let outcome = self.once(deadline.within(ATTEMPT_TIMEOUT));
            let asked = match &outcome {
                Ok(reply) if again(reply) => reply.retry_after(),
                Err(error) if unanswered < 2 && !error.is::<TooLarge>() => {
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

    /// The body of a 200 as it arrives, of any size, failing after `silence` without a byte.
    /// Any other status is the inner error.
    pub fn stream(&self, deadline: Deadline, silence: Duration) -> Result<Result<impl Read + use<>, Reply>> {
        let response = self.start(deadline, Some(silence))?;
        if response.status() != 200 {
            return self.finish(response).map(Err);
        }
        Ok(Ok(response.into_body().into_reader()))
    }

    fn start(&self, deadline: Deadline, silence: Option<Duration>) -> Result<Response<Body>> {
        if deadline.passed() {
            bail!("{}: no time was left to ask", self.http.base);
        }
        let mut request = Request::builder().method(self.method).uri(format!("{}{}", self.http.base, self.path));
        for (name, value) in &self.headers {
            request = request.header(*name, *value);
        }
        let request = request.body(self.body).context("cannot form the request")?;
        let agent = &self.http.agent;
        let request = agent.configure_request(request).timeout_global(Some(deadline.left())).timeout_per_read(silence);
        let request = request.build();
        // Metadata services refuse a GET that has a Content-Length.
        let outcome = if self.method == "GET" { agent.run(request.map(drop)) } else { agent.run(request) };
        outcome.map_err(|error| self.explain(error))
    }

    fn finish(&self, response: Response<Body>) -> Result<Reply> {
        let (head, body) = response.into_parts();
        let body = body.into_with_config().limit(self.limit + 1).read_to_vec().map_err(|error| self.explain(error))?;
        Ok(Reply { status: head.status.as_u16(), headers: head.headers, body: Zeroizing::new(body) })
    }

    fn explain(&self, error: ureq::Error) -> anyhow::Error {
        let explained = match error {
            ureq::Error::Io(error) => match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(error) => pki::explain_to_client(error).context(HandshakeFailed),
                None if error.kind() == ErrorKind::UnexpectedEof => anyhow!("the connection closed before the answer"),
                None => anyhow!("{error}"),
            },
            ureq::Error::Timeout(_) => anyhow!(TimedOut),
            ureq::Error::BodyExceedsLimit(_) => anyhow!(TooLarge(self.limit)),
            ureq::Error::Other(error) => anyhow!("{error}"),
            error => anyhow!("{error}"),
        };
        match self.http.agent.config().proxy() {
            Some(proxy) => {
                explained.context(format!("{} through the proxy {}:{}", self.http.base, proxy.host(), proxy.port()))
            }
            None => explained.context(self.http.base.to_string()),
        }
    }
}
