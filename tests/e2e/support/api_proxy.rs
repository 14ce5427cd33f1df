//! A proxy in front of the API server that ends TLS, so that it can record calls and make some of them fail.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use node_authorizer::pki::{self, Credential, pem};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection, StreamOwned};

use super::wire::read_message;
use super::{Cluster, MockReply, json};

type Rule = dyn Fn(&ApiCall) -> Option<u16> + Send + Sync;

/// It presents the API server's own certificate, so [`Cluster::kubeconfig_through`] works with its `url`.
/// Tokens pass through it, and client certificates do not.
pub struct ApiProxy {
    pub url: String,
    state: Arc<State>,
}

#[derive(Clone, Debug)]
pub struct ApiCall {
    pub method: String,
    pub path: String,
    pub query: String,
    pub body: String,
    /// It is 0 while a rule looks at the call.
    pub status: u16,
}

struct State {
    target: String,
    client: Arc<ClientConfig>,
    rule: Mutex<Arc<Rule>>,
    calls: Mutex<Vec<ApiCall>>,
}

impl ApiProxy {
    pub fn to(cluster: &Cluster) -> Self {
        let [certificate, key] = ["apiserver.pem", "apiserver-key.pem"].map(|name| cluster.file(name));
        let credential = Credential::read(certificate.as_ref(), key.as_ref()).unwrap();
        let server = ServerConfig::builder_with_provider(pki::provider()).with_safe_default_protocol_versions();
        let resolver = Arc::new(SingleCertAndKey::from(credential.certified_key()));
        let server = Arc::new(server.unwrap().with_no_client_auth().with_cert_resolver(resolver));

        let roots = pki::root_store(&pem::read_certificates(cluster.file("ca.pem").as_ref()).unwrap()).unwrap();
        let client = ClientConfig::builder_with_provider(pki::provider()).with_safe_default_protocol_versions();
        let state = Arc::new(State {
            target: cluster.url.trim_start_matches("https://").to_owned(),
            client: client.unwrap().with_root_certificates(roots).with_no_client_auth().into(),
            rule: Mutex::new(Arc::new(|_| None)),
            calls: Mutex::default(),
        });

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { url: format!("https://{}", listener.local_addr().unwrap()), state: state.clone() };
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let _ = socket.set_nodelay(true);
                let (near, state) =
                    (StreamOwned::new(ServerConnection::new(server.clone()).unwrap(), socket), state.clone());
                thread::spawn(move || state.converse(BufReader::new(near)));
            }
        });
        proxy
    }

    /// A call for which `rule` gives a status is answered with it, and never reaches the API server.
    /// The rule may block, which holds up that one call.
    pub fn answer_with(&self, rule: impl Fn(&ApiCall) -> Option<u16> + Send + Sync + 'static) {
        *self.state.rule.lock().unwrap() = Arc::new(rule);
    }

    /// Answers the chosen calls with 500.
    pub fn fail_when(&self, is_chosen: impl Fn(&ApiCall) -> bool + Send + Sync + 'static) {
        self.answer_with(move |call| is_chosen(call).then_some(500));
    }

    /// Answers each call with 500 with this probability.
    pub fn fail_share(&self, share: f64) {
        self.fail_when(move |_| fastrand::f64() < share);
    }

    pub fn heal(&self) {
        self.answer_with(|_| None);
    }

    /// The calls that have been answered, in that order. A watch counts from the start of its answer.
    pub fn calls(&self) -> Vec<ApiCall> {
        self.state.calls.lock().unwrap().clone()
    }

    /// Like [`Self::calls`], and forgets them.
    pub fn take_calls(&self) -> Vec<ApiCall> {
        std::mem::take(&mut self.state.calls.lock().unwrap())
    }
}

impl ApiCall {
    /// Whether it could change what the cluster stores. Reviews and dry runs cannot.
    pub fn is_write(&self) -> bool {
        self.method != "GET" && !self.path.ends_with("reviews") && !self.query.contains("dryRun=")
    }
}

impl State {
    fn converse(&self, mut near: BufReader<impl Read + Write>) -> io::Result<()> {
        let socket = TcpStream::connect(&self.target)?;
        socket.set_nodelay(true)?;
        let session = ClientConnection::new(self.client.clone(), "localhost".try_into().unwrap()).unwrap();
        let mut far = BufReader::new(StreamOwned::new(session, socket));
        loop {
            let (start, headers, body) = read_message(&mut near)?;
            let words: Vec<_> = start.split(' ').collect();
            let (path, query) = words[1].split_once('?').unwrap_or((words[1], ""));
            let call = ApiCall {
                method: words[0].to_owned(),
                path: path.to_owned(),
                query: query.to_owned(),
                body: String::from_utf8_lossy(&body).into_owned(),
                status: 0,
            };
            let rule = self.rule.lock().unwrap().clone();
            if let Some(status) = rule(&call) {
                self.calls.lock().unwrap().push(ApiCall { status, ..call });
                let failure = json!({"kind": "Status", "status": "Failure", "message": "injected", "code": status});
                send(near.get_mut(), &MockReply::json(status, &failure).0)?;
                continue;
            }
            send(far.get_mut(), &encode(&start, &headers, &body))?;
            let (start, headers, body) = read_message(&mut far)?;
            let status = start.split(' ').nth(1).unwrap().parse().unwrap();
            self.calls.lock().unwrap().push(ApiCall { status, ..call });
            send(near.get_mut(), &encode(&start, &headers, &body))?;
            if headers.contains_key("transfer-encoding") {
                pass_chunks(&mut far, near.get_mut())?;
            }
        }
    }
}

fn encode(start: &str, headers: &std::collections::BTreeMap<String, String>, body: &[u8]) -> Vec<u8> {
    let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    [format!("{start}\r\n{headers}\r\n").as_bytes(), body].concat()
}

fn send(to: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).and_then(|()| to.flush())
}

/// Passes each chunk on as it comes, which a watch needs.
fn pass_chunks(from: &mut impl BufRead, to: &mut impl Write) -> io::Result<()> {
    loop {
        let mut size_line = String::new();
        from.read_line(&mut size_line)?;
        let size = usize::from_str_radix(size_line.trim(), 16).map_err(io::Error::other)?;
        let mut chunk = vec![0; size + "\r\n".len()];
        from.read_exact(&mut chunk)?;
        send(to, &[size_line.as_bytes(), &chunk].concat())?;
        if size == 0 {
            return Ok(());
        }
    }
}
