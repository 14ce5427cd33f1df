//! The life of a bootstrap token: issuing it, and deleting it once it is spent, replaced or expired.

mod ledger;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use log::{debug, warn};

pub use ledger::Progress;

use super::ops::Metrics;
use crate::base::agenda::Agenda;
use crate::base::sync::{Current, lock};
use crate::base::time::Deadline;
use crate::identity::Machine;
use crate::kube::{Api, Rejected, token};
use crate::protocol::binding::{Binding, Holder};
use crate::protocol::{IdentityKey, NodeName, Reason, Refusal, Token, TokenId};
use ledger::{GRACE, Issued, Ledger, MAX_PER_MACHINE};

const THREADS: usize = 4;
const DELETE_TIMEOUT: Duration = Duration::from_secs(15);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// About an hour. The token has expired by then, so what is left is only litter.
const DELETE_ATTEMPTS: u16 = 720;
/// How much longer than the issuer another replica waits before it deletes a spent token.
const ISSUERS_HEAD_START: Duration = Duration::from_secs(2);
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(5);

pub struct Tokens {
    api: Current<Api>,
    metrics: Arc<Metrics>,
    lifetime: Duration,
    binds_names: bool,
    ledger: Mutex<Ledger>,
    /// By the token's id.
    deletions: Arc<Agenda<Deletion>>,
    /// How many deletes are under way.
    deleting: Mutex<usize>,
}

struct Deletion {
    /// Where to find the token in the ledger.
    name: NodeName,
    failures: u16,
}

impl Tokens {
    pub fn start(api: Current<Api>, metrics: Arc<Metrics>, lifetime: Duration, binds_names: bool) -> Result<Arc<Self>> {
        let (ledger, deletions, deleting) = Default::default();
        let tokens = Arc::new(Self { api, metrics, lifetime, binds_names, ledger, deletions, deleting });
        let cleaner = tokens.clone();
        let delete = move |id: &str, Deletion { name, failures }| {
            let Some(id) = TokenId::parse(id) else { return };
            cleaner.count_unused(&lock(&cleaner.ledger).take(&name, &mut |token| token.id == id));
            cleaner.delete(id, Deletion { name, failures }, Deadline::after(DELETE_TIMEOUT));
        };
        tokens.deletions.serve("token-cleaner", THREADS, Box::new(delete)).map(|()| tokens)
    }

    pub fn issue(&self, machine: &Machine, cri_socket: Option<&str>, deadline: Deadline) -> Result<Token, Refusal> {
        let (name, key) = (machine.name(), machine.identity().key());
        let groups = self.groups(machine, cri_socket)?;
        // The oldest token goes before the next is made, so that a client in a crash loop cannot outrun us.
        for replaced in self.trim(name, key, MAX_PER_MACHINE - 1) {
            self.deletions.cancel(&replaced.id.to_string());
            self.delete(replaced.id, Deletion { name: name.clone(), failures: 0 }, deadline);
        }
        let started = Instant::now();
        let delete_on_expiry = |id| self.delete_within(id, name, self.lifetime);
        let token = token::create(&self.api.get(), groups.as_deref(), self.lifetime, deadline, &delete_on_expiry)
            .context("cannot create the token")?;
        self.metrics.token_latency.observe(started.elapsed());
        lock(&self.ledger)
            .add(name, Issued { id: token.id, machine: key, at: SystemTime::now(), progress: Progress::Unused });
        delete_on_expiry(token.id);
        // Other requests of the same machine may have been served meanwhile.
        self.trim(name, key, MAX_PER_MACHINE).iter().for_each(|replaced| self.revoke(replaced.id, name));
        Ok(token)
    }

    /// Has the API server judge the machine's token, and stores nothing.
    pub fn rehearse(&self, machine: &Machine, deadline: Deadline) -> Result<(), Refusal> {
        Ok(token::rehearse(&self.api.get(), self.groups(machine, None)?.as_deref(), deadline)?)
    }

    pub fn revoke(&self, id: TokenId, name: &NodeName) {
        self.delete_within(id, name, Duration::ZERO);
    }

    /// Returns how far the token had come before this CSR, or `None` if another replica issued it.
    pub fn note_csr(&self, id: TokenId, name: &NodeName) -> Option<Progress> {
        lock(&self.ledger).note_csr(name, id)
    }

    pub fn note_approval(&self, name: &NodeName, machine: IdentityKey, asked_at: SystemTime) -> Vec<TokenId> {
        lock(&self.ledger).note_approval(name, machine, asked_at)
    }

    /// Deletes the tokens that [`Self::note_approval`] returned, now that the certificate is issued. Two stay for a
    /// moment: the spent one, to fetch the certificate, and the newest, which a restarted kubelet would use.
    pub fn note_certificate(&self, spent: TokenId, name: &NodeName, needless: &[TokenId]) {
        for id in needless {
            let may_be_in_use = *id == spent || Some(id) == needless.last();
            self.delete_within(*id, name, if may_be_in_use { GRACE } else { Duration::ZERO });
        }
    }

    /// Deletes a spent token a little later than its issuer would, in case the issuer was a replica that has died.
    pub fn delete_after_issuer(&self, spent: TokenId, name: &NodeName) {
        self.delete_within(spent, name, GRACE + ISSUERS_HEAD_START);
    }

    /// A kubelet that has registered its Node has its certificate.
    pub fn note_registration(&self, name: &NodeName) {
        let spent = lock(&self.ledger).take(name, &mut |token| token.progress == Progress::Approved);
        spent.iter().for_each(|token| self.revoke(token.id, name));
    }

    /// Before the server stops. A token that a kubelet is about to use stays, because another replica can serve it.
    pub fn clean_up(&self) {
        let spared = lock(&self.ledger).about_to_be_used(SystemTime::now());
        spared.iter().for_each(|id| drop(self.deletions.cancel(&id.to_string())));
        for id in self.deletions.keys() {
            // One that has failed already would only use up the time.
            if let Some(deletion) = self.deletions.cancel(&id).filter(|deletion| deletion.failures == 0) {
                self.deletions.schedule(&id, Deletion { failures: DELETE_ATTEMPTS, ..deletion }, Duration::ZERO, 0);
            }
        }
        let give_up = Deadline::after(TIME_TO_CLEAN_UP);
        let is_done = || self.deletions.keys().is_empty() && *lock(&self.deleting) == 0;
        while give_up.pause(Duration::from_millis(20)) && !is_done() {}
    }

    fn groups(&self, machine: &Machine, cri_socket: Option<&str>) -> Result<Option<String>, Refusal> {
        let (name, holder) = (machine.name().clone(), Some(Holder::of(machine.identity())));
        let binding = Binding { name, holder, cri_socket: cri_socket.map(str::to_owned) };
        self.binds_names.then(|| binding.to_groups().map_err(|error| Reason::BadName.because(error))).transpose()
    }

    fn trim(&self, name: &NodeName, machine: IdentityKey, keep: usize) -> Vec<Issued> {
        let replaced = lock(&self.ledger).trim(name, machine, keep);
        self.count_unused(&replaced);
        replaced
    }

    /// Without name binding we watch no CSRs, so we cannot tell which tokens were used, and count none.
    fn count_unused(&self, ended: &[Issued]) {
        let unused = ended.iter().filter(|token| token.progress == Progress::Unused && self.binds_names);
        unused.for_each(|_| self.metrics.unused_tokens.add_one());
    }

    fn delete_within(&self, id: TokenId, name: &NodeName, longest: Duration) {
        self.deletions.schedule_within(&id.to_string(), Deletion { name: name.clone(), failures: 0 }, longest);
    }

    fn delete(&self, id: TokenId, deletion: Deletion, deadline: Deadline) {
        *lock(&self.deleting) += 1;
        let outcome = token::delete(&self.api.get(), id, deadline);
        *lock(&self.deleting) -= 1;
        match outcome {
            Ok(true) => debug!("deleted the token {id}"),
            Ok(false) => {}
            // The original's RBAC has no delete, and leaves expired tokens to Kubernetes' token cleaner.
            Err(error) if error.is::<Rejected>() && !self.binds_names => {}
            Err(error) if deletion.failures < DELETE_ATTEMPTS => {
                if deletion.failures == 0 {
                    warn!("cannot delete the token {id}, and will keep trying: {error:#}");
                }
                let again = Deletion { failures: deletion.failures + 1, ..deletion };
                self.deletions.schedule(&id.to_string(), again, RETRY_AFTER, 0);
            }
            Err(error) => warn!("cannot delete the token {id}, which is left to expire: {error:#}"),
        }
    }
}
