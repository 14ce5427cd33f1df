//! Deciding the CSRs that were made with our tokens.
//!
//! Every replica sees every CSR, and the API server accepts one decision. The first CSR of a token that this replica
//! issued is decided at once. All others are the backlog, which has threads of its own, so a new node never waits for
//! it. Each replica takes the backlog in a random order, so that they rarely meet.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use log::warn;

use super::client_rules::{check_request, is_ours, token_of};
use super::decision::{self, MAX_NAME_BYTES, Verdict};
use crate::base::agenda::Agenda;
use crate::base::sync::repeat;
use crate::base::time::{Deadline, TIME_FOR_ONE_CALL, unix_seconds, up_to};
use crate::kube::Rejected;
use crate::kube::node::Mark;
use crate::kube::objects::{CLIENT_SIGNER, Csr};
use crate::kube::watch::Event;
use crate::protocol::binding::Binding;
use crate::protocol::{Reason, Refusal, TokenId};
use crate::server::admission::{self, Request};
use crate::server::cluster::ClusterView;
use crate::server::ops::{Metrics, audit};
use crate::server::tokens::{Progress, Tokens};

/// A decision takes two calls. With 50 ms for each, these decide far more than the controller manager signs by default.
const THREADS: usize = 20;
/// Whoever has a token can send any number of CSRs. Past this many, they wait for the next list.
const MAX_BACKLOG: usize = 5000;
/// How long we leave a new CSR to the replica that issued its token, and how long until a failed decision is repeated.
const PAUSE: Duration = Duration::from_secs(2);
/// After this many, the CSR waits for the next list.
const MAX_TRIES_WHEN_REJECTED: u32 = 30;

pub struct ClientCsrs {
    cluster: Arc<ClusterView>,
    tokens: Arc<Tokens>,
    metrics: Arc<Metrics>,
    /// Both are by the CSR's name.
    new_nodes: Arc<Agenda>,
    backlog: Arc<Agenda>,
}

struct Pending {
    name: String,
    version: String,
    token: Option<TokenId>,
    binding: Option<Binding>,
    /// What is wrong with the request itself.
    flaw: Option<Refusal>,
    failures: u32,
}

impl ClientCsrs {
    pub fn start(cluster: Arc<ClusterView>, tokens: Arc<Tokens>, metrics: Arc<Metrics>) -> Result<Arc<Self>> {
        let [new_nodes, backlog] = ["approver", "backlog"].map(|name| Agenda::new(name, THREADS));
        let csrs = Arc::new(Self { cluster, tokens, metrics, new_nodes, backlog });
        let (watcher, mut watch, mut is_listing) = (csrs.clone(), decision::watch(CLIENT_SIGNER), false);
        repeat("csr-watch", move || {
            watch.follow(&watcher.cluster.api.get(), &mut |event: Event<Csr>| match event {
                Event::Listing => is_listing = true,
                Event::Listed => {
                    is_listing = false;
                    watcher.metrics.watch_failed.set(0);
                    watcher.cluster.readiness.note_csr_watch(true);
                }
                Event::Failed => {
                    watcher.metrics.watch_failed.set(1);
                    watcher.cluster.readiness.note_csr_watch(false);
                    watcher.cluster.readiness.check_again_soon();
                }
                Event::Present(csr) if !is_ours(&csr.spec) || csr.metadata.name.len() > MAX_NAME_BYTES => {}
                Event::Present(csr) => watcher.note(csr, is_listing),
                Event::Gone(csr) => watcher.cancel(&csr.metadata.name),
            });
        })?;
        Ok(csrs)
    }

    pub fn is_stuck(&self) -> bool {
        self.new_nodes.is_stuck_for(TIME_FOR_ONE_CALL + PAUSE)
    }

    fn cancel(&self, csr: &str) {
        self.new_nodes.cancel(csr);
        self.backlog.cancel(csr);
    }

    fn note(self: &Arc<Self>, csr: Csr, is_listing: bool) {
        self.cancel(&csr.metadata.name);
        let (token, binding) = (token_of(&csr.spec), Binding::from_groups(&csr.spec.groups).ok());
        let progress = token.zip(binding.as_ref()).and_then(|(id, binding)| self.tokens.note_csr(id, &binding.name));
        if csr.is_pending() {
            let (agenda, pause) = match progress {
                Some(Progress::Unused) => (&self.new_nodes, Duration::ZERO),
                _ if self.backlog.load().waiting >= MAX_BACKLOG => return,
                None if !is_listing => (&self.backlog, PAUSE + up_to(PAUSE / 2)),
                _ => (&self.backlog, up_to(PAUSE / 20)),
            };
            let flaw = check_request(&csr.spec).err().map(|error| Reason::BadCsr.because(error));
            let (name, version, csrs) = (csr.metadata.name.clone(), csr.metadata.resource_version, self.clone());
            let pending = Pending { name, version, token, binding, flaw, failures: 0 };
            agenda.schedule(&csr.metadata.name, pause, Box::new(move || csrs.decide_or_retry(pending)));
        } else if let Some((token, binding)) = token.zip(binding).filter(|_| csr.has_condition("Approved")) {
            // A list repeats the CSRs of the last hour, whose tokens are nearly all gone.
            if csr.status.certificate.is_some() && (progress.is_some() || !is_listing) {
                let age = csr.created().and_then(|time| time.elapsed().ok()).unwrap_or_default();
                self.tokens.note_certificate(token, &binding, age);
            }
            let mark =
                Mark { holder: binding.holder, since: unix_seconds(csr.created().unwrap_or_else(SystemTime::now)) };
            self.cluster.nodes.note_admission(&binding.name, mark, binding.cri_socket);
        }
    }

    fn decide_or_retry(self: Arc<Self>, pending: Pending) {
        let Err(error) = self.decide(&pending) else { return };
        if pending.failures == 0 {
            warn!("cannot decide the CSR {}, and will keep trying: {error:#}", pending.name);
        }
        self.cluster.readiness.check_again_soon();
        // A refusal can pass, as when the API server has just started. One that lasts must not fill the backlog.
        if error.is::<Rejected>() && pending.failures >= MAX_TRIES_WHEN_REJECTED {
            return;
        }
        // The decision may have been stored all the same, and then still needs its audit line. So the watch must not
        // cancel this, and it gets a key that no CSR can have.
        let (key, csrs) = (format!("{}/again", pending.name), self.clone());
        self.backlog.schedule(
            &key,
            PAUSE,
            Box::new(move || csrs.decide_or_retry(Pending { failures: pending.failures + 1, ..pending })),
        );
    }

    /// Checks what may have changed since the token was issued. Every replica comes to the same verdict.
    fn check_still_admitted(&self, binding: &Binding, deadline: Deadline) -> Result<(), Refusal> {
        // The Node is read first, so that a ban still counts if it arrives during that call.
        let node = self.cluster.node(&binding.name, deadline)?;
        let bans = self.cluster.bans(deadline)?;
        admission::check(Request::Csr(binding), &bans, self.cluster.features, || Ok(node))
    }

    fn decide(&self, Pending { name, version, token, binding, flaw, .. }: &Pending) -> Result<()> {
        let deadline = Deadline::for_one_call();
        let refusal = match (flaw, binding) {
            (None, Some(binding)) => self.check_still_admitted(binding, deadline).err(),
            _ => flaw.clone(),
        };
        let verdict = match &refusal {
            None => Verdict::Approved("the request is for the node name that its token is bound to"),
            Some(refusal) if refusal.reason == Reason::Unavailable => anyhow::bail!("{}", refusal.detail),
            Some(refusal) => Verdict::Denied(refusal),
        };
        if !decision::store(&self.cluster.api.get(), name, version, &verdict, deadline)? {
            return Ok(());
        }
        if let (Some(token), Some(binding), Some(refusal)) = (token, binding, &refusal)
            && matches!(refusal.reason, Reason::Banned | Reason::NameShutOut)
        {
            self.tokens.note_ban(*token, &binding.name);
        }
        if refusal.is_none() { &self.metrics.approved_csrs } else { &self.metrics.denied_csrs }.add_one();
        audit::Line {
            event: "csr",
            id: Some(name),
            machine: binding.as_ref().and_then(|binding| binding.holder.identity.as_ref()),
            name: binding.as_ref().map(|binding| binding.name.as_str()),
            outcome: if refusal.is_none() { "approved" } else { "denied" },
            refusal: refusal.as_ref(),
            token: *token,
            ..Default::default()
        }
        .write();
        Ok(())
    }
}
