//! A TLS connection to the server, for speaking the protocol by hand.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use node_authorizer::pki::{self, Certificate, Credential, pem};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::{Lab, PATIENCE, Value};

pub struct Wire(pub BufReader<StreamOwned<ClientConnection, TcpStream>>);

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    /// With names in lower case.
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

impl Wire {
    pub fn config(lab: &Lab, stem: Option<&str>) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        for root in pem::read_certificates(lab.file("ca.pem").as_ref()).unwrap() {
            roots.add(root.der().clone()).unwrap();
        }
        let builder = ClientConfig::builder_with_provider(pki::provider()).with_safe_default_protocol_versions();
        let builder = builder.unwrap().with_root_certificates(roots);
        let Some(stem) = stem else { return builder.with_no_client_auth().into() };
        let [certificate, key] = ["", "-key"].map(|suffix| lab.file(&format!("{stem}{suffix}.pem")));
        let credential = Credential::read(certificate.as_ref(), key.as_ref()).unwrap();
        builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(credential.certified_key()))).into()
    }

    /// The first bytes that a client would send.
    pub fn hello(config: &Arc<ClientConfig>) -> Vec<u8> {
        let mut hello = Vec::new();
        ClientConnection::new(config.clone(), "localhost".try_into().unwrap()).unwrap().write_tls(&mut hello).unwrap();
        hello
    }

    /// The handshake happens with the first read or write.
    pub fn open(port: u16, config: Arc<ClientConfig>, server_name: &str) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_nodelay(true).unwrap();
        let session = ClientConnection::new(config, server_name.to_owned().try_into().unwrap()).unwrap();
        Self(BufReader::new(StreamOwned::new(session, socket)))
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(bytes).and_then(|()| self.0.get_mut().flush())
    }

    pub fn receive(&mut self) -> io::Result<Answer> {
        let (start, headers, body) = read_message(&mut self.0)?;
        let status = start.split(' ').nth(1).unwrap().parse().unwrap();
        Ok(Answer { status, headers, body: String::from_utf8(body).unwrap() })
    }

    pub fn try_request(&mut self, method: &str, path: &str, body: &[u8]) -> io::Result<Answer> {
        let head = format!("{method} {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n\r\n", body.len());
        self.send(&[head.as_bytes(), body].concat())?;
        self.receive()
    }

    #[track_caller]
    pub fn request(&mut self, method: &str, path: &str, body: &[u8]) -> Answer {
        self.try_request(method, path, body).unwrap()
    }

    /// The certificate that the server presents, if the handshake works.
    pub fn server_certificate(&mut self) -> Option<Certificate> {
        self.try_request("GET", "/health", b"").ok()?;
        Certificate::from_der(&self.0.get_ref().conn.peer_certificates()?[0]).ok()
    }
}

/// The first line, the headers and the body of a request or a response.
pub fn read_message(from: &mut impl BufRead) -> io::Result<(String, BTreeMap<String, String>, Vec<u8>)> {
    let mut lines = from.by_ref().lines();
    let start = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    let mut headers = BTreeMap::new();
    while let Some((name, value)) = lines.next().transpose()?.unwrap_or_default().split_once(':') {
        headers.insert(name.to_ascii_lowercase(), value.trim().to_owned());
    }
    let mut body = vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
    from.read_exact(&mut body)?;
    Ok((start, headers, body))
}

impl Answer {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    #[track_caller]
    pub fn token(&self) -> String {
        assert_eq!(self.status, 200, "{}", self.body);
        self.json()["Status"]["Token"].as_str().unwrap().to_owned()
    }

    /// Checks all that the protocol promises of an answer with no token, and returns its reason.
    #[track_caller]
    pub fn is_refused(&self, status: u16, code: &str) -> String {
        let outcome = &self.json()["Status"];
        let reason = outcome["Reason"].as_str().unwrap();
        assert!(self.status == status && reason.starts_with(&format!("{code}: ")), "{} {}", self.status, self.body);
        assert!(outcome["Allowed"] == false && outcome["Token"] == "", "{}", self.body);
        assert!(self.headers.contains_key("x-request-id"));
        assert_eq!(self.headers.contains_key("retry-after"), status == 503);
        reason.to_owned()
    }
}
