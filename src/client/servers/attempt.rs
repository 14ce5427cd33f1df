//! One exchange with one address of one server.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use crate::base::failure::{Failure, FailureKind};
use crate::base::text::excerpt;
use crate::base::time::Deadline;
use crate::client::assignment::Assignment;
use crate::client::cluster::Cluster;
use crate::client::config::Config;
use crate::client::kubeadm::CriSocket;
use crate::identity::Prover;
use crate::kube::JSON;
use crate::net::{BaseUrl, Call, Http, Reply, Route, Trust};
use crate::pki::{CaPin, Certificate};
use crate::protocol::{
    AUTHORIZE_PATH, CHALLENGE_PATH, CLUSTER_PATH, CRI_SOCKET_HEADER, DRY_RUN_HEADER, DRY_RUN_PATH, NodeRegistration,
    REQUEST_ID_HEADER, Reason, SOURCE_HEADER, Token,
};

/// This is above the server's default `--authorization-timeout`, so that its answer arrives.
const DECISION_TIMEOUT: Duration = Duration::from_secs(30);
/// For the answers that a server gives from memory.
const QUICK_ANSWER_TIMEOUT: Duration = Duration::from_secs(8);
/// This is under the time for which the server keeps a challenge.
const PROOF_TIMEOUT: Duration = Duration::from_secs(50);
const MAX_REPLY_BYTES: u64 = 64 << 10;

/// One address of one server. Through a proxy, the proxy picks the address.
pub struct Target<'a> {
    pub server: &'a BaseUrl,
    pub address: Option<SocketAddr>,
    /// How long it may take over each answer, so that the others get their turn.
    pub patience: Duration,
    pub deadline: Deadline,
}

pub struct Granted {
    pub assignment: Assignment,
    /// `None` in a dry run, and only then.
    pub token: Option<Token>,
    pub request_id: String,
}

/// Why an attempt did not succeed.
pub struct AttemptFailure {
    pub cause: Cause,
    pub error: anyhow::Error,
    /// The pause that the server asked for.
    pub retry_after: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    /// This machine could not make its proof.
    NoProof(FailureKind),
    NoAnswer,
    /// The server may answer differently later.
    NotNow,
    /// A 409 is about this machine, and not about the server that was asked.
    Conflict(Option<Reason>),
    Refused,
}

impl Cause {
    pub fn with(self, error: anyhow::Error) -> AttemptFailure {
        AttemptFailure { cause: self, error, retry_after: Duration::ZERO }
    }
}

/// What the server publishes, and the cluster CAs that its certificate names. This needs no client certificate, so a
/// joined node can follow the server after its own has expired.
pub fn ask_for_cluster(target: &Target, roots: &[Certificate]) -> Result<(Cluster, Vec<CaPin>), AttemptFailure> {
    let http = target.connect(Trust { roots: Some(roots), credential: None })?;
    let reply = target.send(http.call("GET", CLUSTER_PATH), QUICK_ANSWER_TIMEOUT)?;
    let cluster = reply.json().and_then(|info| Cluster::from_info(&info));
    let named = http.peer_certificate().map(|certificate| certificate.named_cluster_cas());
    cluster.and_then(|it| Ok((it, named.context("no certificate")?))).map_err(|error| target.malformed(error))
}

/// The challenge and the proof travel on one connection, so that both reach the same replica.
pub fn ask_for_token(
    target: &Target,
    config: &Config,
    trust: Trust,
    prover: &mut dyn Prover,
    runtime: Option<&CriSocket>,
    dry_run: bool,
) -> Result<Granted, AttemptFailure> {
    let http = target.connect(trust)?;
    let post = |path: &str, body: &[u8], longest: Duration| {
        let mut call = http.call("POST", path).header(SOURCE_HEADER, config.source.name).body(JSON, body);
        if let Some(socket) = runtime {
            call = call.header(CRI_SOCKET_HEADER, socket.as_str());
        }
        if dry_run {
            call = call.header(DRY_RUN_HEADER, "true");
        }
        target.send(call, longest)
    };

    let no_proof = |error| {
        let Failure { kind, error } = Failure::from(error);
        Cause::NoProof(kind).with(error)
    };
    let request = prover.challenge_request(target.deadline.within(PROOF_TIMEOUT)).map_err(no_proof)?;
    let challenge = request.map(|request| post(CHALLENGE_PATH, &request, QUICK_ANSWER_TIMEOUT)).transpose()?;
    let challenge = challenge.as_ref().map_or(&[][..], |reply| &reply.body);
    let proof = prover.prove(challenge, target.deadline.within(PROOF_TIMEOUT)).map_err(no_proof)?;

    let prefix = if dry_run { DRY_RUN_PATH } else { AUTHORIZE_PATH };
    let reply = post(&format!("{prefix}{}", config.identity.node_name), &proof, DECISION_TIMEOUT)?;
    granted(&reply, dry_run).map_err(|error| target.malformed(error))
}

fn granted(reply: &Reply, dry_run: bool) -> Result<Granted> {
    let NodeRegistration { spec, status } = reply.json()?;
    ensure!(status.allowed, "malformed reply: status 200, but not allowed: {}", excerpt(&status.reason));
    let token = Token::parse(&status.token);
    ensure!(token.is_some() || dry_run, "malformed reply: status 200, but the token is empty or invalid");
    let assignment = Assignment::new(&spec.node_name, spec.taints, spec.provider_id).context("malformed reply")?;
    Ok(Granted { assignment, token, request_id: request_id(reply) })
}

fn request_id(reply: &Reply) -> String {
    excerpt(reply.header(REQUEST_ID_HEADER).unwrap_or("with no id"))
}

impl Target<'_> {
    /// ` at ADDRESS`, where the URL does not show it already.
    pub fn at(&self) -> String {
        self.address.filter(|_| self.server.ip().is_none()).map(|it| format!(" at {}", it.ip())).unwrap_or_default()
    }

    fn connect(&self, trust: Trust) -> Result<Http, AttemptFailure> {
        let route = self.address.map_or(Route::Environment, Route::Address);
        Http::new(self.server.clone(), trust, route).map_err(|error| Cause::NoAnswer.with(error))
    }

    /// Any status but 200 is a failure.
    fn send(&self, call: Call, longest: Duration) -> Result<Reply, AttemptFailure> {
        let reply = call.limit(MAX_REPLY_BYTES).once(self.deadline.within(self.patience.min(longest)));
        let reply = reply.map_err(|error| Cause::NoAnswer.with(error))?;
        if reply.status == 200 { Ok(reply) } else { Err(self.refusal(&reply)) }
    }

    fn malformed(&self, error: anyhow::Error) -> AttemptFailure {
        Cause::NotNow.with(error.context(self.server.to_string()))
    }

    fn refusal(&self, reply: &Reply) -> AttemptFailure {
        let server = self.server;
        let said = reply.json::<NodeRegistration>().map(|registration| registration.status.reason).unwrap_or_default();
        let reason = said.split_once(':').and_then(|(code, _)| Reason::from_code(code));
        let error = match (said.as_str(), reason) {
            ("", _) => anyhow!("{server}: status {} with no reason; see that server's log", reply.status),
            (_, None) => anyhow!("{server}: {} (request {})", excerpt(&said), request_id(reply)),
            (_, Some(reason)) => {
                anyhow!("{server}: {} (request {}); {}", excerpt(&said), request_id(reply), reason.remedy())
            }
        };
        let cause = match reply.status {
            // The Go original gives no reason, and it also answers 403 for a name that is only busy.
            403 if !said.is_empty() => Cause::Refused,
            409 => Cause::Conflict(reason),
            _ => Cause::NotNow,
        };
        AttemptFailure { cause, error, retry_after: reply.retry_after() }
    }
}
