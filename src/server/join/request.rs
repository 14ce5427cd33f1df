//! One request to join, from its proof to its token. It waits on the cloud and on Kubernetes, so it runs on a worker.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use zeroize::Zeroizing;

use super::outcome::{Admitted, Reporter, RequestFacts};
use crate::base::sync::{Current, catch_panic};
use crate::base::time::Deadline;
use crate::identity::{Authorizer, ClientCertificate, JoinRequest, Machine};
use crate::kube::Api;
use crate::protocol::{NodeName, Reason, Refusal};
use crate::server::admission;
use crate::server::config::Features;
use crate::server::inventory::Inventory;
use crate::server::nodes::ShutOuts;
use crate::server::ops::Readiness;
use crate::server::tokens::Tokens;
use crate::server::transport::http::Response;
use crate::server::transport::{HangUp, Job};

/// What every join is decided with.
pub struct Gate {
    pub api: Current<Api>,
    pub inventory: Current<Inventory>,
    pub shut_outs: Arc<ShutOuts>,
    pub tokens: Arc<Tokens>,
    pub readiness: Arc<Readiness>,
    pub reporter: Reporter,
    pub features: Features,
    /// `--authorization-timeout`
    pub timeout: Duration,
}

pub struct Join {
    pub gate: Arc<Gate>,
    pub facts: RequestFacts,
    pub proof: Proof,
    pub cri_socket: Option<String>,
    pub deadline: Deadline,
}

/// What the node has shown, and the source that judges it.
pub struct Proof {
    pub authorizer: Arc<dyn Authorizer>,
    pub document: Zeroizing<Vec<u8>>,
    pub challenge: Option<Zeroizing<Vec<u8>>>,
    pub certificate: Option<ClientCertificate>,
}

impl Job for Join {
    fn deadline(&self) -> Deadline {
        self.deadline
    }

    fn run(mut self: Box<Self>, hang_up: &HangUp) -> Response {
        let outcome = catch_panic(|| self.decide(hang_up));
        let outcome = outcome.unwrap_or_else(|| Err(Reason::Unavailable.because("internal error")));
        self.gate.reporter.conclude(self.facts, outcome)
    }

    fn turn_away(self: Box<Self>) -> Response {
        self.gate.reporter.conclude(self.facts, Err(Reason::Overloaded.because("too many requests are waiting")))
    }
}

impl Join {
    fn decide(&mut self, hang_up: &HangUp) -> Result<Admitted, Refusal> {
        let asked_name: NodeName = self.facts.name.parse().map_err(|error| Reason::BadName.because(error))?;
        // Without this, under overload, every request would start with too little time left to finish.
        if self.facts.received.elapsed() > self.gate.timeout / 3 {
            return Err(Reason::Overloaded.because("the request waited too long for its turn"));
        }
        check_client_is_there(hang_up)?;
        self.gate.readiness.check()?;

        let machine = self.check_proof(&asked_name)?;
        self.facts.name = machine.name().to_string();
        self.facts.machine = Some(machine.identity().clone());

        self.admit(&machine, hang_up).inspect_err(|refusal| {
            if refusal.reason == Reason::Unavailable {
                self.gate.readiness.check_again_soon();
            }
        })
    }

    fn check_proof(&self, asked_name: &NodeName) -> Result<Machine, Refusal> {
        let (Proof { authorizer, document, challenge, certificate }, started) = (&self.proof, Instant::now());
        let proven = authorizer.authorize(&JoinRequest {
            asked_name,
            document,
            challenge: challenge.as_ref().map(|kept| kept.as_slice()),
            peer: self.facts.peer,
            certificate: certificate.as_ref(),
            machines: &self.gate.inventory.get().newest,
            now: SystemTime::now(),
            deadline: self.deadline,
        });
        self.gate.reporter.metrics.authorizer_latency.observe(started.elapsed());
        proven
    }

    fn admit(&self, machine: &Machine, hang_up: &HangUp) -> Result<Admitted, Refusal> {
        let Gate { api, inventory, shut_outs, tokens, features, .. } = &*self.gate;
        let (name, inventory) = (machine.name(), inventory.get());
        admission::check_not_banned(
            name,
            Some(machine.identity().key()),
            &inventory,
            &*shut_outs.list(self.deadline)?,
        )?;
        admission::check_machine(machine, self.facts.peer, &inventory, *features)?;

        self.check_still_wanted(hang_up)?;
        if let Some(node) = api.get().node(name, self.deadline)? {
            admission::check_node(machine, &node, *features)?;
        }

        self.check_still_wanted(hang_up)?;
        let token = if self.facts.is_dry_run {
            tokens.rehearse(machine, self.deadline)?;
            None
        } else {
            let token = tokens.issue(machine, self.cri_socket.as_deref(), self.deadline)?;
            check_client_is_there(hang_up).inspect_err(|_| tokens.revoke(token.id, name))?;
            Some(token)
        };
        let provider_id = machine.kubelet_provider_id().map(str::to_owned);
        Ok(Admitted { token, taints: inventory.taints_for(name), provider_id })
    }

    fn check_still_wanted(&self, hang_up: &HangUp) -> Result<(), Refusal> {
        if self.deadline.passed() {
            return Err(Reason::Unavailable.because("there was no decision within --authorization-timeout"));
        }
        check_client_is_there(hang_up)
    }
}

fn check_client_is_there(hang_up: &HangUp) -> Result<(), Refusal> {
    if hang_up.has_happened() {
        return Err(Reason::Abandoned.because("the client hung up before the answer"));
    }
    Ok(())
}
