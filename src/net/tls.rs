//! TLS for outgoing connections.
//!
//! We do not use ureq's own connector. It drops the alert of a failed handshake, from which the server learns the
//! cause, and it panics on a client certificate that it cannot use.

use std::fmt;
use std::io::{self, IoSlice, Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use ureq::Error;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport, TransportAdapter, time,
};

use crate::base::sync::lock;
use crate::pki::{self, Certificate, Credential};

/// Room for the largest head of a request or a response. Each connection has four buffers, and at ureq's default
/// of 128 KiB they would be most of our memory.
pub(super) const BUFFER_BYTES: usize = 12 << 10;
/// Each server behind a load balancer can have a certificate of its own, and each is renewed now and then.
const MAX_REMEMBERED_CERTIFICATES: usize = 32;
/// A handshake that is silent for this long has stalled. On a lossy link, TCP can take seconds to resend a packet.
const LONGEST_SILENCE_IN_HANDSHAKE: Duration = Duration::from_secs(15);

/// Whom to trust, and as whom to appear. The default trusts the public web and is anonymous.
#[derive(Clone, Copy, Default)]
pub struct Trust<'a> {
    pub roots: Option<&'a [Certificate]>,
    pub credential: Option<&'a Credential>,
}

#[derive(Clone)]
pub(super) struct Tls {
    config: Arc<ClientConfig>,
    /// In DER.
    presented: Arc<Mutex<Vec<Vec<u8>>>>,
}

struct Encrypted {
    stream: StreamOwned<ClientConnection, Socket>,
    buffers: LazyBuffers,
}

/// Sends all the records that are ready in one write.
struct Socket(TransportAdapter);

impl Tls {
    pub fn new(trust: Trust) -> Result<Self> {
        let roots = match trust.roots {
            Some(roots) => pki::root_store(roots).context("the CA file")?,
            None => RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() },
        };
        let builder = ClientConfig::builder_with_provider(pki::provider()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_root_certificates(roots).with_no_client_auth();
        if let Some(credential) = trust.credential {
            config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(credential.certified_key()));
        }
        config.resumption = Resumption::disabled();
        Ok(Self { config: config.into(), presented: Arc::default() })
    }

    /// The peer's own certificates, with the one that was seen last at the end.
    pub fn presented(&self) -> Vec<Certificate> {
        lock(&self.presented).iter().flat_map(|der| Certificate::from_der(der)).collect()
    }

    fn remember(&self, certificate: &[u8]) {
        let mut presented = lock(&self.presented);
        presented.retain(|known| known != certificate);
        if presented.len() == MAX_REMEMBERED_CERTIFICATES {
            presented.remove(0);
        }
        presented.push(certificate.to_vec());
    }
}

impl<In: Transport> Connector<In> for Tls {
    type Out = Box<dyn Transport>;

    fn connect(&self, details: &ConnectionDetails, below: Option<In>) -> Result<Option<Self::Out>, Error> {
        let below = below.ok_or(Error::ConnectionFailed)?.boxed();
        if !details.needs_tls() {
            return Ok(Some(below));
        }
        let host = details.uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).map_err(|_| Error::Tls("the host name is not valid"))?;
        let mut session = ClientConnection::new(self.config.clone(), name).map_err(io::Error::other)?;
        let mut socket = Socket(TransportAdapter::new(below, details.current_time.clone()));
        let timeout = NextTimeout { per_read: Some(LONGEST_SILENCE_IN_HANDSHAKE.into()), ..time_left(details) };
        socket.0.set_timeout(timeout);
        session.set_buffer_limit(None);
        session.complete_io(&mut socket)?;
        if let Some([certificate, ..]) = session.peer_certificates() {
            self.remember(certificate);
        }
        let buffers = LazyBuffers::new(BUFFER_BYTES, BUFFER_BYTES);
        Ok(Some(Box::new(Encrypted { stream: StreamOwned::new(session, socket), buffers })))
    }
}

/// What opening the socket has left of the time for connecting.
fn time_left(details: &ConnectionDetails) -> NextTimeout {
    let (time::Instant::Exact(started), time::Duration::Exact(allowed)) = (details.now, details.timeout.after) else {
        return details.timeout;
    };
    NextTimeout { after: allowed.saturating_sub(started.elapsed()).into(), ..details.timeout }
}

impl Transport for Encrypted {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    /// This only encrypts the output. The next read sends it, so that a head and its body travel together.
    fn transmit_output(&mut self, amount: usize, _: NextTimeout) -> Result<(), Error> {
        Ok(self.stream.conn.writer().write_all(&self.buffers.output()[..amount])?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.stream.sock.0.set_timeout(timeout);
        let amount = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.0.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn write_vectored(&mut self, records: &[IoSlice]) -> io::Result<usize> {
        self.write(&records.iter().map(|record| &**record).collect::<Vec<_>>().concat())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("TLS")
    }
}

impl fmt::Debug for Encrypted {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("TLS")
    }
}
