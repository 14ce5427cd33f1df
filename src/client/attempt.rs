//! One attempt at one address: the challenge, the proof and the answer.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::Config;
use super::trust::TlsFiles;
use crate::base::failure::Failure;
use crate::base::text::excerpt;
use crate::base::time::Deadline;
use crate::identity::Verifier;
use crate::kube::JSON;
use crate::net::{BaseUrl, Http, Reply, Route};
use crate::protocol::{
    AUTHORIZE_PATH, CHALLENGE_PATH, DRY_RUN_PATH, NodeName, NodeRegistration, REQUEST_ID_HEADER, Reason, Token,
};

/// Above the server's default `--authorization-timeout`, so that its answer arrives.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
const CHALLENGE_TIMEOUT: Duration = Duration::from_secs(8);
/// Under the time for which the server keeps a challenge.
const PROOF_TIMEOUT: Duration = Duration::from_secs(50);
const MAX_REPLY_BYTES: u64 = 64 << 10;

/// One address of one server. Through a proxy, the proxy picks the address.
#[derive(Clone, PartialEq)]
pub struct Target<'a> {
    pub server: &'a BaseUrl,
    pub address: Option<SocketAddr>,
}

pub struct Granted {
    pub name: NodeName,
    /// `None` in a dry run, and only then.
    pub token: Option<Token>,
    pub request_id: String,
}

pub enum Setback {
    /// This machine could not make its proof.
    NoProof(Failure),
    NoAnswer(anyhow::Error),
    /// An answer that is no refusal for good.
    NotNow {
        error: anyhow::Error,
        reason: Option<Reason>,
        retry_after: Duration,
    },
    Refused(anyhow::Error),
}

pub struct Attempt<'a> {
    pub config: &'a Config,
    pub files: &'a TlsFiles,
    pub dry_run: bool,
}

impl Attempt<'_> {
    /// The server has `patience` for each answer; making the proof is bounded only by `deadline`.
    pub fn run(
        &self,
        target: &Target,
        verifier: &mut dyn Verifier,
        patience: Duration,
        deadline: Deadline,
    ) -> Result<Granted, Setback> {
        // An agent of its own keeps the challenge and the proof on one connection to one replica.
        let route = target.address.map_or(Route::Environment, Route::Address);
        let http = Http::new(target.server.clone(), self.files.for_server(), route).map_err(Setback::NoAnswer)?;
        let post = |path: &str, body: &[u8], longest: Duration| {
            let call = http.call("POST", path).body(JSON, body).limit(MAX_REPLY_BYTES);
            let reply = call.once(deadline.within(patience.min(longest))).map_err(Setback::NoAnswer)?;
            if reply.status == 200 { Ok(reply) } else { Err(setback(target.server, &reply)) }
        };

        let no_proof = |error| Setback::NoProof(Failure::from(error));
        let request = verifier.challenge_request(deadline.within(PROOF_TIMEOUT)).map_err(no_proof)?;
        let challenge = request.map(|request| post(CHALLENGE_PATH, &request, CHALLENGE_TIMEOUT)).transpose()?;
        let challenge = challenge.as_ref().map_or(&[][..], |reply| &reply.body);
        let proof = verifier.prove(challenge, deadline.within(PROOF_TIMEOUT)).map_err(no_proof)?;

        let prefix = if self.dry_run { DRY_RUN_PATH } else { AUTHORIZE_PATH };
        let reply = post(&format!("{prefix}{}", self.config.identity.node_name), &proof, ANSWER_TIMEOUT)?;
        self.granted(&reply).map_err(|error| Setback::NotNow {
            error: error.context(target.server.to_string()),
            reason: None,
            retry_after: Duration::ZERO,
        })
    }

    fn granted(&self, reply: &Reply) -> Result<Granted> {
        let NodeRegistration { spec, status } = reply.json()?;
        if !status.allowed {
            bail!("malformed reply: status 200, but not allowed: {}", excerpt(&status.reason));
        }
        let token = Token::parse(&status.token);
        ensure!(token.is_some() || self.dry_run, "malformed reply: status 200, but the token is empty or invalid");
        let name = spec.node_name.parse().context("malformed reply")?;
        Ok(Granted { name, token, request_id: request_id(reply) })
    }
}

fn setback(server: &BaseUrl, reply: &Reply) -> Setback {
    let said = reply.json::<NodeRegistration>().map(|registration| registration.status.reason).unwrap_or_default();
    let reason = said.split_once(':').and_then(|(code, _)| Reason::from_code(code));
    let error = match (said.as_str(), reason) {
        ("", _) => anyhow!("{server}: status {} with no reason; see that server's log", reply.status),
        (_, None) => anyhow!("{server}: {} (request {})", excerpt(&said), request_id(reply)),
        (_, Some(reason)) => {
            anyhow!("{server}: {} (request {}); {}", excerpt(&said), request_id(reply), reason.remedy())
        }
    };
    // A 403 with no reason is the original's, which also sends it for a name that is only busy.
    if reply.status == 403 && !said.is_empty() {
        return Setback::Refused(error);
    }
    Setback::NotNow { error, reason, retry_after: reply.retry_after() }
}

fn request_id(reply: &Reply) -> String {
    excerpt(reply.header(REQUEST_ID_HEADER).unwrap_or("with no id"))
}

impl Setback {
    pub fn error(&self) -> &anyhow::Error {
        match self {
            Self::NoProof(Failure { error, .. })
            | Self::NoAnswer(error)
            | Self::NotNow { error, .. }
            | Self::Refused(error) => error,
        }
    }
}

impl Target<'_> {
    /// The address, where the URL does not show it already.
    pub fn resolved(&self) -> Option<SocketAddr> {
        self.address.filter(|_| self.server.ip().is_none())
    }
}

impl fmt::Display for Target<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.resolved() {
            Some(address) => write!(formatter, "{} at {}", self.server, address.ip()),
            None => self.server.fmt(formatter),
        }
    }
}
