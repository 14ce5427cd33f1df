//! A server on a mock AWS that checks signatures and can be made to misbehave, and nodes to ask it.

use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use node_authorizer::base::secret::Secret;
use node_authorizer::identity::aws::sigv4;

use super::cloud::{self, Cloud, Instance, MASTER, REGION};
use crate::support::*;

pub const STS: &str = "GetCallerIdentity";
pub const EC2: &str = "DescribeInstances";
pub const NONCE_HEADER: &str = "x-node-authorizer-nonce";
pub const CLUSTER_HEADER: &str = "x-node-authorizer-cluster";

type Alteration = Arc<dyn Fn(&MockRequest, MockReply) -> MockReply + Send + Sync>;

pub struct Rig {
    pub cluster: &'static Cluster,
    pub lab: Lab,
    pub cloud: Cloud,
    /// No other test in the shared cluster has its name.
    pub node: Instance,
    alteration: Arc<Mutex<Option<Alteration>>>,
}

impl Rig {
    pub fn new() -> Result<Self, String> {
        let alteration = Arc::new(Mutex::new(None::<Alteration>));
        let current = alteration.clone();
        let cloud = Cloud::altered(move |request, usual| {
            let judged = match cloud::action(request).as_str() {
                STS if !is_signed(request, "sts") => sts_error(403, "SignatureDoesNotMatch", "It does not match."),
                EC2 | cloud::DRY_RUN if !is_signed(request, "ec2") => cloud::ec2_error(401, "AuthFailure"),
                _ => usual,
            };
            let alter = current.lock().unwrap().clone();
            match alter {
                Some(alter) => alter(request, judged),
                None => judged,
            }
        });
        Ok(Self { cluster: Cluster::shared()?, lab: Lab::new(), cloud, node: any_instance(), alteration })
    }

    /// Until the next alteration, for an API action or for metadata whose path ends in `what`.
    pub fn alter(
        &self,
        what: &'static str,
        alter: impl Fn(&MockRequest, MockReply) -> MockReply + Send + Sync + 'static,
    ) {
        *self.alteration.lock().unwrap() = Some(Arc::new(move |request, usual| {
            if cloud::action(request) == what || request.path.ends_with(what) { alter(request, usual) } else { usual }
        }));
    }

    pub fn replace(&self, what: &'static str, from: &str, to: &str) {
        let (from, to) = (from.to_owned(), to.to_owned());
        self.alter(what, move |_, usual| {
            let body = body_of(&usual);
            assert_has(&body, &from);
            MockReply::new(200, body.replace(&from, &to))
        });
    }

    pub fn restore(&self) {
        *self.alteration.lock().unwrap() = None;
    }

    pub fn server_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.lab.server_command(self.cluster, "aws", arguments);
        command.envs(self.cloud.server_environment());
        command
    }

    pub fn server(&self, arguments: &[&str]) -> Server {
        Server::ready(&mut self.server_command(arguments))
    }

    /// The real client, on a machine that has not joined.
    pub fn client(&self, server: &Server, arguments: &[&str]) -> Command {
        let mut command = self.lab.client(self.cluster, &server.url, "aws", arguments);
        command.envs(self.cloud.client_environment(self.node));
        command
    }

    /// One attempt, as the client makes it.
    pub fn join(&self, server: &Server) -> Answer {
        self.join_with(server, |challenge| proof(self.node, &challenge, &[]))
    }

    pub fn join_with(&self, server: &Server, prove: impl FnOnce(Value) -> Value) -> Answer {
        let mut wire = self.lab.connect(server, Some("client"));
        let proof = prove(wire.request("POST", "/challenge", b"").json());
        wire.request("POST", "/authorize/asked", proof.to_string().as_bytes())
    }

    pub fn send_unchallenged(&self, server: &Server, body: impl ToString) -> Answer {
        self.lab.connect(server, Some("client")).request("POST", "/authorize/asked", body.to_string().as_bytes())
    }

    pub fn requests_for(&self, what: &str) -> Vec<MockRequest> {
        let is_wanted = |request: &MockRequest| cloud::action(request) == what || request.path.ends_with(what);
        self.cloud.0.requests().into_iter().filter(is_wanted).collect()
    }
}

pub fn any_instance() -> Instance {
    Instance(fastrand::u32(..MASTER - 2000))
}

/// A node's answer to a challenge, whose signature does not cover the headers in `unsigned`.
pub fn proof(node: Instance, challenge: &Value, unsigned: &[&str]) -> Value {
    let (credentials, date) = (node.credentials(), sigv4::timestamp(SystemTime::now()));
    let mut headers = vec![
        ("host", challenge["StsUrl"].as_str().unwrap().rsplit('/').next().unwrap()),
        ("content-type", "application/x-www-form-urlencoded; charset=utf-8"),
        ("x-amz-date", &date),
        ("x-amz-security-token", credentials["Token"].as_str().unwrap()),
        (NONCE_HEADER, challenge["Nonce"].as_str().unwrap()),
        (CLUSTER_HEADER, challenge["Cluster"].as_str().unwrap()),
    ];
    headers.retain(|(name, _)| !unsigned.contains(name));
    let body = b"Action=GetCallerIdentity&Version=2011-06-15";
    let request = sigv4::Request { service: "sts", region: REGION, method: "POST", path: "/", headers, body };
    json!({"Document": "", "Sts": {
        "Nonce": challenge["Nonce"],
        "Cluster": challenge["Cluster"],
        "Region": REGION,
        "Date": date,
        "AccessKeyId": credentials["AccessKeyId"],
        "SessionToken": credentials["Token"],
        "Signature": request.signature(&secret_key(node)),
    }})
}

pub fn sts_error(status: u16, code: &str, message: &str) -> MockReply {
    let error = format!("<Error><Type>Sender</Type><Code>{code}</Code><Message>{message}</Message></Error>");
    MockReply::new(status, format!("<ErrorResponse>{error}</ErrorResponse>"))
}

pub fn body_of(reply: &MockReply) -> String {
    String::from_utf8_lossy(&reply.0).split_once("\r\n\r\n").unwrap().1.to_owned()
}

fn secret_key(instance: Instance) -> Secret {
    Secret::new(instance.credentials()["SecretAccessKey"].as_str().unwrap())
}

/// Over the headers that the request itself lists, as AWS does it. The signer is the product's,
/// which AWS's vectors and moto judge in their own tests.
fn is_signed(request: &MockRequest, service: &str) -> bool {
    let (signer, authorization) = (Instance::signer_of(request), request.header("authorization"));
    let names = authorization.split(['=', ',']).nth(3).unwrap_or_default().split(';');
    let received = sigv4::Request {
        service,
        region: authorization.split('/').nth(2).unwrap_or_default(),
        method: &request.method,
        path: &request.path,
        headers: names.map(|name| (name, request.header(name))).collect(),
        body: &request.body,
    };
    let credentials = signer.credentials();
    let signature = received.signature(&secret_key(signer));
    authorization == received.authorization(credentials["AccessKeyId"].as_str().unwrap(), &signature)
        && credentials["Token"] == request.header("x-amz-security-token")
}
