//! The `gcp` source against a mock of Google Cloud, and against tokens that Google signed.

pub mod cloud;
mod instances;
mod joins;
mod outages;
mod partial;
mod samples;
mod tokens;

use std::process::Command;
use std::sync::{Arc, Mutex};

use node_authorizer::identity::cloud::PROBE_NAME;

use crate::support::*;
use cloud::{Cloud, KEY_ID};

const KEYS: &str = "/certs";
const INSTANCES: &str = "/instances/";

type Fault = Box<dyn FnMut(&MockRequest) -> Option<MockReply> + Send>;

/// A server, and a cloud whose answers the test can change.
struct Site {
    cluster: &'static Cluster,
    lab: Lab,
    cloud: Cloud,
    server: Server,
    fault: Arc<Mutex<Fault>>,
}

impl Site {
    fn new(flags: &[&str]) -> Result<Self, String> {
        Self::starting_with(flags, "", |_| None)
    }

    /// As after [`Self::intercept`], for what the server already fetches when it starts.
    fn starting_with(
        flags: &[&str],
        part: &'static str,
        reply: impl FnMut(&MockRequest) -> Option<MockReply> + Send + 'static,
    ) -> Result<Self, String> {
        let fault = Arc::new(Mutex::new(fault_at(part, reply)));
        let current = fault.clone();
        let cloud = Cloud::start_with(move |_, request| current.lock().unwrap()(request))?;
        let (cluster, lab) = (Cluster::shared()?, Lab::new());
        let server = Server::ready(lab.server_command(cluster, "gcp", flags).envs(cloud.server_environment()));
        Ok(Self { cluster, lab, cloud, server, fault })
    }

    /// Until the next call, `reply` may answer the requests whose path has `part`.
    fn intercept(&self, part: &'static str, reply: impl FnMut(&MockRequest) -> Option<MockReply> + Send + 'static) {
        *self.fault.lock().unwrap() = fault_at(part, reply);
    }

    fn heal(&self) {
        self.intercept("", |_| None);
    }

    /// Changes what `instances.get` shows of node 0. Like Google, it sends only the fields asked for.
    fn show(&self, change: impl FnOnce(&mut Value)) {
        let mut instance = self.cloud.fleet.instance(0);
        change(&mut instance);
        self.intercept(INSTANCES, move |request| {
            Some(MockReply::json(200, &partial::select(&instance, &request.fields()["fields"])))
        });
    }

    /// The server's check of its own access is left out.
    fn calls(&self, part: &str) -> usize {
        self.cloud
            .mock
            .requests()
            .iter()
            .filter(|request| request.path.contains(part) && !request.path.contains(PROBE_NAME))
            .count()
    }

    fn client(&self, node: u64) -> Command {
        let mut client = self.lab.client(self.cluster, &self.server.url, "gcp", &[]);
        client.envs(self.cloud.client_environment(node));
        client
    }

    /// Takes a challenge, and sends the document that `prove` makes from its audience.
    fn send(&self, prove: impl FnOnce(&str) -> String) -> Answer {
        let mut wire = self.lab.connect(&self.server, Some("client"));
        let nonce = wire.request("POST", "/challenge", b"").json()["Nonce"].take();
        let document = prove(&format!("node-authorizer/{}/{}", Lab::CLUSTER_NAME, nonce.as_str().unwrap()));
        wire.request("POST", "/authorize/asked", document.as_bytes())
    }

    /// Node 0's token, changed before it is signed.
    fn ask_with(&self, change: impl FnOnce(&mut Value)) -> Answer {
        self.send(|audience| {
            let mut claims = self.cloud.fleet.claims(0, audience);
            change(&mut claims);
            cloud::sign(&cloud::header(KEY_ID), &claims)
        })
    }

    fn ask(&self) -> Answer {
        self.ask_with(|_| {})
    }

    fn ask_under(&self, header: &Value) -> Answer {
        self.send(|audience| cloud::sign(header, &self.cloud.fleet.claims(0, audience)))
    }
}

fn fault_at(part: &'static str, mut reply: impl FnMut(&MockRequest) -> Option<MockReply> + Send + 'static) -> Fault {
    Box::new(move |request| {
        (request.path.contains(part) && !request.path.contains(PROBE_NAME)).then(|| reply(request))?
    })
}

#[track_caller]
fn granted_name(answer: &Answer) -> String {
    answer.token();
    answer.json()["Spec"]["NodeName"].as_str().unwrap().to_owned()
}
