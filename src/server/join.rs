//! One request to join, from its proof to its answer and audit line.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use zeroize::Zeroizing;

use super::routes::Caller;
use super::transport::http::{RequestId, Response};
use super::transport::{HangUp, Job};
use super::{Server, admission, audit, tokens};
use crate::base::sync::catch_panic;
use crate::base::text::excerpt;
use crate::base::time::Deadline;
use crate::identity::{Machine, Registration};
use crate::kube::JSON;
use crate::protocol::{NodeName, NodeRegistration, Reason, Refusal, RegistrationSpec, RegistrationStatus, Token};

/// What the answer and the audit line need to know of a request.
pub struct Ticket {
    id: RequestId,
    peer: IpAddr,
    /// As asked for, until the proof says better.
    name: String,
    machine: Option<String>,
    dry_run: bool,
    received: Instant,
}

pub struct Join {
    ticket: Ticket,
    document: Zeroizing<Vec<u8>>,
    caller: Caller,
    pub deadline: Deadline,
    /// The listener sets this when the client hangs up.
    pub abandoned: HangUp,
}

impl Join {
    pub fn new(server: &Server, ticket: Ticket, document: Zeroizing<Vec<u8>>, caller: Caller) -> Self {
        let deadline = Deadline::after(server.config.authorization_timeout);
        Self { ticket, document, caller, deadline, abandoned: HangUp::default() }
    }

    pub fn turn_away(self, server: &Server) -> Response {
        self.ticket.refuse(server, Reason::Overloaded.because("too many requests are waiting"))
    }

    /// Waits on the cloud and the API server, so it runs on a worker.
    pub fn run(mut self, server: &Server) -> Response {
        let outcome =
            catch_panic(|| self.decide(server)).unwrap_or_else(|| Err(Reason::Unavailable.because("internal error")));
        self.ticket.conclude(server, outcome)
    }

    /// A dry run ends with no token.
    fn decide(&mut self, server: &Server) -> Result<Option<Token>, Refusal> {
        let features = server.config.features;
        let asked_name: NodeName = self.ticket.name.parse().map_err(|error| Reason::BadName.because(error))?;
        // Otherwise, under overload, every request would start with too little time left to finish.
        if self.ticket.received.elapsed() > server.config.authorization_timeout / 3 {
            return Err(Reason::Overloaded.because("the request waited too long for its turn"));
        }
        self.check_client_is_there()?;
        server.readiness.check()?;

        let machines = server.machines.get();
        let started = Instant::now();
        let proven = server.authorizer.authorize(&Registration {
            asked_name: &asked_name,
            document: &self.document,
            challenge: self.caller.challenge.as_ref().map(|kept| kept.as_slice()),
            peer: self.caller.address,
            certificate: self.caller.certificate.as_ref(),
            machines: &machines,
            now: SystemTime::now(),
            deadline: self.deadline,
        });
        server.metrics.authorizer_latency.observe(started.elapsed());
        let machine = proven?;
        self.ticket.name = machine.name().to_string();
        self.ticket.machine = Some(machine.identity().to_string());

        admission::check_machine(&machine, self.caller.address, &machines, features)?;
        self.admit(server, &machine).inspect_err(|refusal| {
            if refusal.reason == Reason::Unavailable {
                server.readiness.doubt();
            }
        })
    }

    fn admit(&self, server: &Server, machine: &Machine) -> Result<Option<Token>, Refusal> {
        self.check_still_wanted()?;
        if let Some(node) = server.api.get().node(machine.name(), self.deadline)? {
            admission::check_node(machine, &node, server.config.features)?;
        }
        self.check_still_wanted()?;
        if self.ticket.dry_run {
            return tokens::rehearse(server, machine, self.deadline).map(|()| None);
        }
        let started = Instant::now();
        let token = tokens::issue(server, machine, self.deadline)?;
        server.metrics.token_latency.observe(started.elapsed());
        self.check_client_is_there().inspect_err(|_| server.tokens.delete_after(token.id, Duration::ZERO))?;
        Ok(Some(token))
    }

    fn check_still_wanted(&self) -> Result<(), Refusal> {
        if self.deadline.passed() {
            return Err(Reason::Unavailable.because("there was no decision within --authorization-timeout"));
        }
        self.check_client_is_there()
    }

    fn check_client_is_there(&self) -> Result<(), Refusal> {
        if self.abandoned.has_happened() {
            return Err(Reason::Abandoned.because("the client hung up before the answer"));
        }
        Ok(())
    }
}

impl Ticket {
    pub fn new(id: RequestId, peer: IpAddr, name: &str, dry_run: bool) -> Self {
        Self { id, peer, name: excerpt(name), machine: None, dry_run, received: Instant::now() }
    }

    pub fn refuse(self, server: &Server, refusal: Refusal) -> Response {
        self.conclude(server, Err(refusal))
    }

    fn conclude(self, server: &Server, outcome: Result<Option<Token>, Refusal>) -> Response {
        let outcome = outcome.as_ref().map(Option::as_ref);
        let refusal = outcome.err();
        audit::Line {
            event: if self.dry_run { "dry-run" } else { "join" },
            id: &self.id.to_string(),
            source: server.config.sources[0].name,
            machine: self.machine.as_deref(),
            name: Some(self.name.as_str()).filter(|name| !name.is_empty()),
            peer: Some(self.peer),
            outcome: match refusal.map(|refusal| refusal.reason.status()) {
                None => "allowed",
                Some(500..) => "error",
                Some(_) => "denied",
            },
            refusal,
            token: outcome.ok().flatten().map(|token| token.id),
        }
        .write();
        if !self.dry_run {
            server.metrics.record_decision(refusal.map(|refusal| refusal.reason));
            server.metrics.request_latency.observe(self.received.elapsed());
        }
        answer(self.id, self.peer, &self.name, outcome)
    }
}

pub fn answer(id: RequestId, peer: IpAddr, name: &str, outcome: Result<Option<&Token>, &Refusal>) -> Response {
    let registration = NodeRegistration {
        spec: RegistrationSpec { node_name: name.to_owned(), remote_addr: peer.to_string(), ..Default::default() },
        status: RegistrationStatus {
            allowed: outcome.is_ok(),
            token: outcome.ok().flatten().map(|token| token.whole().expose().to_owned()).unwrap_or_default(),
            reason: outcome.err().map(Refusal::to_string).unwrap_or_default(),
        },
    };
    let mut body = serde_json::to_vec(&registration).unwrap_or_default();
    body.push(b'\n');
    Response::new(id, outcome.map_or_else(|refusal| refusal.reason.status(), |_| 200), JSON, body)
}

impl Job for (Arc<Server>, Join) {
    fn deadline(&self) -> Deadline {
        self.1.deadline
    }
    fn run(self: Box<Self>, hang_up: &HangUp) -> Response {
        Join { abandoned: hang_up.clone(), ..self.1 }.run(&self.0)
    }
    fn turn_away(self: Box<Self>) -> Response {
        self.1.turn_away(&self.0)
    }
}
