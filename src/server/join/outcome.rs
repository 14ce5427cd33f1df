//! How a request to join ends: its answer, its audit line, its metrics and its Event.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use crate::kube::JSON;
use crate::protocol::{Identity, NodeRegistration, Refusal, RegistrationSpec, RegistrationStatus, Token};
use crate::server::ops::{Events, Metrics, audit};
use crate::server::transport::http::{RequestId, Response};

/// What is known of a request so far.
pub struct RequestFacts {
    pub id: RequestId,
    pub peer: IpAddr,
    pub received: Instant,
    pub is_dry_run: bool,
    pub source: Option<&'static str>,
    /// The name that was asked for, until the proof gives the real one.
    pub name: String,
    pub machine: Option<Identity>,
    /// The machine has to wait for its own last kubelet to be counted as gone, which is no cause for a warning.
    pub is_returning: bool,
}

/// What an admitted machine is told.
#[derive(Default)]
pub struct Admitted {
    /// `None` in a dry run.
    pub token: Option<Token>,
    pub taints: Vec<String>,
    pub provider_id: Option<String>,
}

pub struct Reporter {
    pub metrics: Arc<Metrics>,
    pub events: Arc<Events>,
}

impl RequestFacts {
    pub fn new(peer: IpAddr) -> Self {
        let (id, received, name) = (RequestId::generate(), Instant::now(), String::new());
        Self { id, peer, received, is_dry_run: false, source: None, name, machine: None, is_returning: false }
    }

    /// For a refusal that is no decision about a machine, such as a failing probe or a malformed request.
    pub fn refuse_unaudited(self, refusal: Refusal) -> Response {
        log::debug!("request {} from {}: {refusal}", self.id, self.peer);
        self.answer(Err(refusal))
    }

    fn answer(self, outcome: Result<Admitted, Refusal>) -> Response {
        let (status, reason) = match &outcome {
            Ok(_) => (200, String::new()),
            Err(refusal) => (refusal.reason.status(), refusal.to_string()),
        };
        let Admitted { token, taints, provider_id } = outcome.unwrap_or_default();
        let token = token.map(|token| token.whole().expose().to_owned()).unwrap_or_default();
        let (node_name, remote_addr, request) = (self.name, self.peer.to_string(), String::new());
        let registration = NodeRegistration {
            spec: RegistrationSpec { node_name, remote_addr, request, taints, provider_id },
            status: RegistrationStatus { allowed: status == 200, token, reason },
        };
        let mut body = serde_json::to_vec(&registration).unwrap_or_default();
        body.push(b'\n');
        Response::new(self.id, status, JSON, body)
    }
}

impl Reporter {
    pub fn conclude(&self, facts: RequestFacts, outcome: Result<Admitted, Refusal>) -> Response {
        let refusal = outcome.as_ref().err();
        let is_denied = refusal.is_some_and(|refusal| refusal.reason.status() < 500);
        audit::Line {
            event: if facts.is_dry_run { "dry-run" } else { "join" },
            id: Some(&facts.id.to_string()),
            source: facts.source,
            machine: facts.machine.as_ref(),
            name: Some(facts.name.as_str()).filter(|name| !name.is_empty()),
            peer: Some(facts.peer),
            outcome: refusal.map_or("allowed", |_| if is_denied { "denied" } else { "error" }),
            refusal,
            token: outcome.as_ref().ok().and_then(|admitted| admitted.token.as_ref()).map(|token| token.id),
        }
        .write();
        if !facts.is_dry_run {
            self.metrics.record_decision(refusal.map(|refusal| refusal.reason));
            self.metrics.request_latency.observe(facts.received.elapsed());
            if let Some(refusal) = refusal.filter(|_| is_denied)
                && let Some(machine) = facts.machine.as_ref().or(refusal.machine.as_ref())
            {
                self.events.publish(machine, facts.name.parse().ok(), facts.peer, refusal, !facts.is_returning);
            }
        }
        facts.answer(outcome)
    }
}
