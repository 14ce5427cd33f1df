//! An HTTP server on loopback that stands in for a cloud, or for a server that misbehaves.

use std::collections::BTreeMap;
use std::io::{self, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use node_authorizer::pki::{self, Credential};
use percent_encoding::percent_decode_str;
use rustls::sign::SingleCertAndKey;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::wire::read_message;
use super::{Lab, Value};

type Handler = dyn Fn(&MockRequest) -> MockReply + Send + Sync;

/// Stops accepting when dropped.
pub struct Mock {
    pub url: String,
    pub address: SocketAddr,
    requests: Arc<Mutex<Vec<MockRequest>>>,
    stopped: Arc<AtomicBool>,
    handler: Arc<Handler>,
}

#[derive(Clone, Debug)]
pub struct MockRequest {
    pub method: String,
    pub path: String,
    pub query: String,
    /// With names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

/// The bytes to send. None at all closes the connection.
pub struct MockReply(pub Vec<u8>);

impl Mock {
    pub fn start(handler: impl Fn(&MockRequest) -> MockReply + Send + Sync + 'static) -> Self {
        Self::serve("127.0.0.1:0", None, Arc::new(handler))
    }

    /// For another loopback address, such as `[::1]:0`.
    pub fn start_at(address: &str, handler: impl Fn(&MockRequest) -> MockReply + Send + Sync + 'static) -> Self {
        Self::serve(address, None, Arc::new(handler))
    }

    /// With the lab's `server.pem`.
    pub fn start_tls(lab: &Lab, handler: impl Fn(&MockRequest) -> MockReply + Send + Sync + 'static) -> Self {
        let credential =
            Credential::read(lab.file("server.pem").as_ref(), lab.file("server-key.pem").as_ref()).unwrap();
        let builder =
            ServerConfig::builder_with_provider(pki::provider()).with_safe_default_protocol_versions().unwrap();
        let resolver = Arc::new(SingleCertAndKey::from(credential.certified_key()));
        Self::serve(
            "127.0.0.1:0",
            Some(builder.with_no_client_auth().with_cert_resolver(resolver).into()),
            Arc::new(handler),
        )
    }

    /// The same service as a cloud offers it: over TLS from the lab's CA, and this far away.
    pub fn remote(&self, lab: &Lab, latency: Duration) -> Self {
        let handler = self.handler.clone();
        Self::start_tls(lab, move |request| {
            let reply = handler(request);
            thread::sleep(latency);
            reply
        })
    }

    /// A token bucket, with which clouds limit calls. Each use takes a token, and says whether there was one.
    pub fn bucket(size: f64, refills_per_second: f64) -> Box<dyn Fn() -> bool + Send + Sync> {
        let state = Mutex::new((size, Instant::now()));
        Box::new(move || {
            let (tokens, filled) = &mut *state.lock().unwrap();
            let elapsed = std::mem::replace(filled, Instant::now()).elapsed();
            *tokens = size.min(*tokens + elapsed.as_secs_f64() * refills_per_second);
            let has_one = *tokens >= 1.0;
            *tokens -= f64::from(u8::from(has_one));
            has_one
        })
    }

    fn serve(address: &str, tls: Option<Arc<ServerConfig>>, handler: Arc<Handler>) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let address = listener.local_addr().unwrap();
        let url = format!("http{}://{address}", if tls.is_some() { "s" } else { "" });
        let mock = Self { url, address, requests: Arc::default(), stopped: Arc::default(), handler: handler.clone() };
        let (requests, stopped) = (mock.requests.clone(), mock.stopped.clone());
        thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !stopped.load(Ordering::SeqCst)) {
                let (tls, handler, requests) = (tls.clone(), handler.clone(), requests.clone());
                let _ = socket.set_nodelay(true);
                thread::spawn(move || match tls {
                    Some(config) => {
                        converse(StreamOwned::new(ServerConnection::new(config).unwrap(), socket), &*handler, &requests)
                    }
                    None => converse(socket, &*handler, &requests),
                });
            }
        });
        mock
    }

    pub fn requests(&self) -> Vec<MockRequest> {
        self.requests.lock().unwrap().clone()
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

fn converse(stream: impl Read + Write, handler: &Handler, requests: &Mutex<Vec<MockRequest>>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let (start, headers, body) = read_message(&mut stream)?;
        let mut words = start.split(' ');
        let (method, target) = (words.next().unwrap().to_owned(), words.next().unwrap_or_default());
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let request = MockRequest { method, path: path.to_owned(), query: query.to_owned(), headers, body };
        requests.lock().unwrap().push(request.clone());
        let MockReply(bytes) = handler(&request);
        if bytes.is_empty() {
            return Ok(());
        }
        stream.get_mut().write_all(&bytes)?;
        stream.get_mut().flush()?;
    }
}

impl MockRequest {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    /// The decoded fields of the query and of a form body.
    pub fn fields(&self) -> BTreeMap<String, String> {
        let decode = |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned();
        let all = format!("{}&{}", self.query, String::from_utf8_lossy(&self.body));
        all.split('&')
            .filter_map(|pair| pair.split_once('='))
            .map(|(name, value)| (decode(name), decode(value)))
            .collect()
    }
}

impl MockReply {
    pub fn new(status: u16, body: impl AsRef<[u8]>) -> Self {
        let head = format!("HTTP/1.1 {status} Mock\r\nContent-Length: {}\r\n\r\n", body.as_ref().len());
        Self([head.as_bytes(), body.as_ref()].concat())
    }

    pub fn json(status: u16, body: &Value) -> Self {
        Self::new(status, body.to_string()).header("Content-Type", "application/json")
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        let after_status = self.0.iter().position(|byte| *byte == b'\n').unwrap() + 1;
        self.0.splice(after_status..after_status, format!("{name}: {value}\r\n").bytes());
        self
    }
}
