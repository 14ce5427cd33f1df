//! A proxy in front of the API server that ends TLS, so that it can record calls and make some of them fail.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use node_authorizer::pki::{self, Credential, pem};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection, StreamOwned};

use super::wire::read_message;
use super::{Cluster, Lab, MockReply, json, unique};

type Rule = dyn Fn(&ApiCall) -> Option<ApiFault> + Send + Sync;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ApiFault {
    /// The call never reaches the API server, and is answered with this status.
    Status(u16),
    /// The API server acts on the call, and the caller gets this status, as when etcd is slow to confirm a write.
    StatusAfterActing(u16),
    /// The API server acts on the call, and the connection closes before the answer.
    LostAnswer,
    /// The API server acts on the call, and the connection closes in the middle of the answer's body.
    CutAnswer,
}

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
    /// It is 0 while a rule looks at the call, and if the answer was lost.
    pub status: u16,
}

struct State {
    target: String,
    client: Arc<ClientConfig>,
    rule: Mutex<Arc<Rule>>,
    round_trip: Mutex<Duration>,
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
            round_trip: Mutex::default(),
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

    /// Writes a kubeconfig by which a command reaches the cluster through this proxy, with every right.
    pub fn admin_kubeconfig(&self, cluster: &Cluster, lab: &Lab) -> String {
        let name = unique("proxied-admin");
        let accounts = "/api/v1/namespaces/kube-system/serviceaccounts";
        cluster.must("POST", accounts, json!({"metadata": {"name": name}}));
        let binding = json!({
            "metadata": {"name": name},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
            "subjects": [{"kind": "ServiceAccount", "namespace": "kube-system", "name": name}],
        });
        cluster.must("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding);
        let request = cluster.must("POST", &format!("{accounts}/{name}/token"), json!({"spec": {}}));
        let kubeconfig = cluster.kubeconfig(json!({"token": request["status"]["token"]}));
        lab.write(&format!("{name}.kubeconfig"), kubeconfig.to_string().replace(&cluster.url, &self.url))
    }

    /// Replaces the rule that chooses each call's fault. The rule may block, which holds up that one call.
    pub fn inject(&self, rule: impl Fn(&ApiCall) -> Option<ApiFault> + Send + Sync + 'static) {
        *self.state.rule.lock().unwrap() = Arc::new(rule);
    }

    /// Gives this share of the calls a fault of any kind, at random.
    pub fn disturb_share(&self, share: f64) {
        use ApiFault::{CutAnswer, LostAnswer, Status, StatusAfterActing};
        let faults = [Status(500), Status(503), StatusAfterActing(500), LostAnswer, CutAnswer];
        self.inject(move |_| fastrand::choice(faults).filter(|_| fastrand::f64() < share));
    }

    /// Makes each call take this much longer, and each new connection twice this, for its TCP and TLS handshakes.
    pub fn set_round_trip(&self, round_trip: Duration) {
        *self.state.round_trip.lock().unwrap() = round_trip;
    }

    /// A call for which `rule` gives a status is answered with it, and never reaches the API server.
    pub fn answer_with(&self, rule: impl Fn(&ApiCall) -> Option<u16> + Send + Sync + 'static) {
        self.inject(move |call| rule(call).map(ApiFault::Status));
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
        thread::sleep(2 * self.round_trip());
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
            thread::sleep(self.round_trip());
            let rule = self.rule.lock().unwrap().clone();
            let fault = rule(&call);
            if let Some(ApiFault::Status(status)) = fault {
                self.record(call, status);
                send(near.get_mut(), &failure(status))?;
                continue;
            }
            send(far.get_mut(), &encode(&start, &headers, &body))?;
            let (start, headers, body) = read_message(&mut far)?;
            let status = start.split(' ').nth(1).unwrap().parse().unwrap();
            let is_chunked = headers.contains_key("transfer-encoding");
            match fault {
                Some(ApiFault::StatusAfterActing(status)) => {
                    self.record(call, status);
                    if is_chunked {
                        pass_chunks(&mut far, &mut io::sink())?;
                    }
                    send(near.get_mut(), &failure(status))?;
                }
                Some(ApiFault::LostAnswer) => {
                    self.record(call, 0);
                    return Ok(());
                }
                Some(ApiFault::CutAnswer) => {
                    self.record(call, 0);
                    let mut body = body;
                    if is_chunked {
                        pass_chunks(&mut far, &mut body)?;
                    }
                    return send(near.get_mut(), &encode(&start, &headers, &body[..body.len() / 2]));
                }
                Some(ApiFault::Status(_)) | None => {
                    self.record(call, status);
                    send(near.get_mut(), &encode(&start, &headers, &body))?;
                    if is_chunked {
                        pass_chunks(&mut far, near.get_mut())?;
                    }
                }
            }
        }
    }

    fn round_trip(&self) -> Duration {
        *self.round_trip.lock().unwrap()
    }

    fn record(&self, call: ApiCall, status: u16) {
        self.calls.lock().unwrap().push(ApiCall { status, ..call });
    }
}

fn failure(status: u16) -> Vec<u8> {
    MockReply::json(status, &json!({"kind": "Status", "status": "Failure", "message": "injected", "code": status})).0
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
