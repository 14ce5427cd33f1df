//! Deciding the CSRs that were made with our tokens. Every replica does this.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use log::warn;

use super::client_rules::{check_request, is_ours, token_of};
use super::decision::{self, MAX_NAME_BYTES, TIMEOUT};
use super::turns::{Turn, Turns};
use crate::base::agenda::Agenda;
use crate::base::sync::{Current, repeat};
use crate::base::time::Deadline;
use crate::base::watchdog::Watchdog;
use crate::kube::Api;
use crate::kube::objects::{CLIENT_SIGNER, Csr};
use crate::kube::watch::Event;
use crate::protocol::binding::Binding;
use crate::protocol::{Reason, Refusal, TokenId};
use crate::server::admission;
use crate::server::config::Features;
use crate::server::inventory::Inventory;
use crate::server::nodes::{Nodes, ShutOuts};
use crate::server::ops::{Metrics, Readiness, audit};
use crate::server::tokens::Tokens;

/// A decision takes two calls. With 50 ms for each, these decide far more than the controller manager signs by default.
const THREADS: usize = 20;
const RETRY_AFTER: Duration = Duration::from_secs(2);

pub struct ClientCsrsSettings {
    pub api: Current<Api>,
    pub inventory: Current<Inventory>,
    pub nodes: Arc<Nodes>,
    pub shut_outs: Arc<ShutOuts>,
    pub tokens: Arc<Tokens>,
    pub readiness: Arc<Readiness>,
    pub metrics: Arc<Metrics>,
    pub features: Features,
}

pub struct ClientCsrs {
    settings: ClientCsrsSettings,
    /// By the CSR's name.
    pending: Arc<Agenda<Box<Pending>>>,
    turns: Turns,
    watchdog: Watchdog,
}

struct Pending {
    version: Box<str>,
    token: Option<TokenId>,
    checked: Result<Binding, Box<Flaw>>,
    turn: Turn,
    has_failed: bool,
}

/// What is wrong with the request itself.
struct Flaw {
    refusal: Refusal,
    binding: Option<Binding>,
}

fn binding_in(checked: &Result<Binding, Box<Flaw>>) -> Option<&Binding> {
    checked.as_ref().map_or_else(|flaw| flaw.binding.as_ref(), Some)
}

impl ClientCsrs {
    pub fn start(settings: ClientCsrsSettings) -> Result<Arc<Self>> {
        let csrs =
            Arc::new(Self { settings, pending: Arc::default(), turns: Turns::new(), watchdog: Watchdog::default() });
        let (decider, watcher, mut watch) = (csrs.clone(), csrs.clone(), decision::watch(CLIENT_SIGNER));
        csrs.pending.serve("approver", THREADS, Box::new(move |name, pending| decider.take_turn(name, pending)))?;
        repeat("csr-watch", move || {
            let ClientCsrsSettings { api, metrics, readiness, .. } = &watcher.settings;
            let mut is_listing = false;
            let mut is_healthy = true;
            watch.follow(&api.get(), &mut |event: Event<Csr>| match event {
                Event::Listing => is_listing = true,
                Event::Failed => is_healthy = false,
                Event::Listed => is_listing = false,
                Event::Present(csr) if !is_ours(&csr.spec) || csr.metadata.name.len() > MAX_NAME_BYTES => {}
                Event::Present(csr) if csr.is_pending() => watcher.note_pending(csr, is_listing),
                Event::Present(csr) => watcher.note_decided(&csr, is_listing),
                Event::Gone(csr) => drop(watcher.pending.cancel(&csr.metadata.name)),
            });
            metrics.watch_failed.set((!is_healthy).into());
            if !is_healthy {
                readiness.check_again_soon();
            }
        })?;
        Ok(csrs)
    }

    pub fn is_stuck(&self) -> bool {
        self.watchdog.overdue() >= THREADS
    }

    fn note_pending(&self, csr: Csr, is_listing: bool) {
        let (name, version) = (&csr.metadata.name, csr.metadata.resource_version.as_str());
        // Every new list repeats the CSRs that are already scheduled. One that has not changed is not checked again.
        if let Some(known) = self.pending.cancel(name).filter(|known| *known.version == *version) {
            let Turn { after, rank, .. } = known.turn;
            return self.pending.schedule(name, known, after, rank);
        }
        let checked = check_request(&csr.spec).map_err(|error| {
            Box::new(Flaw {
                refusal: Reason::BadCsr.because(error),
                binding: Binding::from_groups(&csr.spec.groups).ok(),
            })
        });
        let token = token_of(&csr.spec);
        let progress = token.zip(binding_in(&checked)).and_then(|(id, it)| self.settings.tokens.note_csr(id, &it.name));
        let turn = self.turns.for_csr(progress, is_listing);
        let pending = Pending { version: version.into(), token, checked, turn, has_failed: false };
        self.pending.schedule(name, pending.into(), turn.after, turn.rank);
    }

    fn note_decided(&self, csr: &Csr, is_listing: bool) {
        let ClientCsrsSettings { nodes, tokens, .. } = &self.settings;
        if self.pending.cancel(&csr.metadata.name).is_some() {
            self.turns.note_decision_by_another();
        }
        let (Some(token), Ok(binding)) = (token_of(&csr.spec), Binding::from_groups(&csr.spec.groups)) else { return };
        let (Binding { name, holder, cri_socket }, is_own) =
            (&binding, tokens.note_csr(token, &binding.name).is_some());
        if !csr.has_condition("Approved") {
            return;
        }
        let mut needless = Vec::new();
        if let Some(holder) = holder {
            needless = tokens.note_approval(name, holder.key, csr.created().unwrap_or_else(SystemTime::now));
            // A list repeats old CSRs. If the Node has its mark already, noting the admission again would bring
            // back the cri-socket annotation, which `kubeadm upgrade` may have removed.
            if !is_listing || !nodes.is_marked(name, holder.key) {
                nodes.note_admission(name, holder.clone(), cri_socket.clone());
            }
        }
        if csr.status.certificate.is_some() {
            tokens.note_certificate(token, name, &needless);
            // A list repeats the CSRs of the last hour, whose tokens are nearly all gone. So during a list we
            // delete only the tokens that this replica issued.
            if is_own || !is_listing {
                tokens.delete_after_issuer(token, name);
            }
        }
    }

    fn take_turn(&self, csr: &str, pending: Box<Pending>) {
        let (deference, rank) = (self.turns.deference(pending.turn), pending.turn.rank);
        if !deference.is_zero() {
            return self.pending.schedule_if_absent(csr, pending, deference, rank);
        }
        let deadline = Deadline::after(TIMEOUT);
        if let Err(error) = self.watchdog.during(deadline, || self.decide(csr, &pending, deadline)) {
            if !pending.has_failed {
                warn!("cannot decide the CSR {csr}, and will keep trying: {error:#}");
            }
            self.settings.readiness.check_again_soon();
            self.pending.schedule_if_absent(csr, Pending { has_failed: true, ..*pending }.into(), RETRY_AFTER, rank);
        }
    }

    fn decide(&self, csr: &str, pending: &Pending, deadline: Deadline) -> Result<()> {
        let ClientCsrsSettings { api, tokens, metrics, .. } = &self.settings;
        let refusal = match &pending.checked {
            Ok(binding) => self.check_still_admitted(binding, deadline)?.err(),
            Err(flaw) => Some(flaw.refusal.clone()),
        };
        let (verdict, message) = match &refusal {
            None => ("Approved", "the request is for the node name that its token is bound to".to_owned()),
            Some(refusal) => ("Denied", refusal.to_string()),
        };
        if !decision::store(&api.get(), csr, &pending.version, verdict, &message, deadline)? {
            self.turns.note_decision_by_another();
            return Ok(());
        }
        let binding = binding_in(&pending.checked);
        if let (Some(token), Some(binding), Some(refusal)) = (pending.token, binding, &refusal)
            && matches!(refusal.reason, Reason::Banned | Reason::NameShutOut)
        {
            tokens.revoke(token, &binding.name);
        }
        if refusal.is_none() { &metrics.approved_csrs } else { &metrics.denied_csrs }.add_one();
        audit::Line {
            event: "csr",
            id: Some(csr),
            machine: binding.and_then(|binding| binding.holder.as_ref()?.identity.as_ref()),
            name: binding.map(|binding| binding.name.as_str()),
            outcome: if refusal.is_none() { "approved" } else { "denied" },
            refusal: refusal.as_ref(),
            token: pending.token,
            ..Default::default()
        }
        .write();
        Ok(())
    }

    /// Checks what may have changed since the token was issued. The outer error is the API server's.
    fn check_still_admitted(&self, binding: &Binding, deadline: Deadline) -> Result<Result<(), Refusal>> {
        let ClientCsrsSettings { api, inventory, shut_outs, features, .. } = &self.settings;
        let (name, machine) = (&binding.name, binding.holder.as_ref().map(|holder| holder.key));
        let node = api.get().node(name, deadline)?;
        Ok(admission::check_not_banned(name, machine, &inventory.get(), &*shut_outs.list(deadline)?)
            .and_then(|()| node.map_or(Ok(()), |node| admission::check_name_is_free(name, &node, *features))))
    }
}
