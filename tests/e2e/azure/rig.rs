//! A cluster, a lab and a mock Azure, and the ways in which tests approach a server.

use std::process::Command;
use std::time::SystemTime;

use node_authorizer::identity::cloud::PROBE_NAME;
use node_authorizer::pki::Credential;

use super::cloud::*;
use crate::support::*;

/// The machine that asks, unless a test says otherwise.
pub const NODE: usize = 7;

/// A path, and the status and body to answer it with.
pub type Replies = Vec<(String, u16, Value)>;

pub struct Rig {
    pub cluster: &'static Cluster,
    pub lab: Lab,
    pub cloud: Cloud,
}

impl Rig {
    pub fn new() -> Result<Self, String> {
        Ok(Self { cluster: Cluster::shared()?, lab: Lab::new(), cloud: Cloud::start()? })
    }

    /// The server remembers no machine, so that a test can change what Azure says between two requests.
    pub fn server_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.lab.server_command(self.cluster, "azure", arguments);
        command.args(self.cloud.server_flags()).envs(self.cloud.server_environment()).env("AZURE_CACHE_TTL", "0s");
        command
    }

    pub fn server(&self, arguments: &[&str]) -> Server {
        Server::ready(&mut self.server_command(arguments))
    }

    pub fn client(&self, server: &Server, arguments: &[&str]) -> Command {
        let mut command = self.lab.client(self.cluster, &server.url, "azure", arguments);
        command.envs(self.cloud.client_environment(NODE));
        command
    }

    /// The real client, and then what kubelet would do with its token.
    #[track_caller]
    pub fn joins_as(&self, server: &Server, name: &str) {
        self.client(server, &[]).finish().ends(0, &format!("authorized as {name}"));
        self.cluster.redeem(&self.lab.token(), name);
    }

    /// Asks for a challenge, and sends the proof that `prove` makes of its nonce.
    pub fn send(&self, server: &Server, prove: impl FnOnce(&str) -> Value) -> Answer {
        let mut wire = self.lab.connect(server, Some("client"));
        let challenge = wire.request("POST", "/challenge", b"").json();
        wire.request("POST", "/authorize/asked", prove(challenge["Nonce"].as_str().unwrap()).to_string().as_bytes())
    }

    pub fn ask(&self, server: &Server) -> Answer {
        self.ask_signed_by(server, self.cloud.signer())
    }

    pub fn ask_signed_by(&self, server: &Server, signer: &Credential) -> Answer {
        self.send(server, |nonce| proof(&fresh(nonce), signer, &resource_id(NODE)))
    }

    pub fn ask_as(&self, server: &Server, resource_id: &str) -> Answer {
        self.send(server, |nonce| proof(&fresh(nonce), self.cloud.signer(), resource_id))
    }

    /// Resource Manager's replies for these paths, in place of the healthy ones.
    pub fn serve(&self, replies: Replies) {
        self.cloud.intercept(move |request| {
            replies
                .iter()
                .find(|(path, ..)| *path == request.path)
                .map(|(_, status, body)| MockReply::json(*status, body))
        });
    }

    /// The server's check of its own access is left out.
    pub fn calls(&self, path_part: &str) -> Vec<MockRequest> {
        self.cloud
            .mock
            .requests()
            .into_iter()
            .filter(|request| request.path.contains(path_part) && !request.path.contains(PROBE_NAME))
            .collect()
    }
}

pub fn fresh(nonce: &str) -> Value {
    content(NODE, nonce, SystemTime::now())
}

pub fn proof(content: &Value, signer: &Credential, resource_id: &str) -> Value {
    json!({"Document": sign(content, signer), "ResourceID": resource_id})
}
