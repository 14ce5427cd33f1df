//! The thread that keeps the shut-out list in step with the bans, and says what it does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use log::{error, warn};

use super::list::ShutOuts;
use super::plan::{Entries, OwnFile, Planner};
use super::targets::{self, MAX_WITHOUT_A_NODE, Targets};
use crate::base::sync::{Current, repeat};
use crate::base::text::is_repetition;
use crate::base::time::Deadline;
use crate::kube::records::{BINDINGS, SHUT_OUT, ShutOut, ShutOutList};
use crate::kube::{Api, MERGE_PATCH};
use crate::protocol::Ban;
use crate::server::inventory::Inventory;
use crate::server::nodes::registry::Nodes;
use crate::server::ops::{Extra, Extras, Metrics, audit};

const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(500);
const MAX_WARNINGS_PER_LOAD: usize = 20;

pub struct Keeper {
    pub api: Current<Api>,
    pub inventory: Current<Inventory>,
    pub nodes: Arc<Nodes>,
    pub extras: Arc<Extras>,
    pub metrics: Arc<Metrics>,
    /// The names of the sources that this server runs.
    pub sources: Vec<&'static str>,
}

#[derive(Default)]
struct Memory {
    planner: Planner,
    /// The version of the list that our last change replaced.
    replaced_version: Option<String>,
    /// The digest of the last file whose bans were checked for mistakes.
    reviewed: [u8; 32],
    reported_masters: BTreeSet<ShutOut>,
    last_error: String,
}

impl Keeper {
    pub fn start(self) -> Result<Arc<ShutOuts>> {
        let alarm = self.nodes.bans_alarm.clone();
        let shut_outs = ShutOuts::watch(self.api.clone(), self.extras.clone(), alarm.clone())?;
        let (list, mut memory) = (shut_outs.clone(), Memory::default());
        repeat("shut-out", move || {
            alarm.wait();
            if let Some(pause) = self.keep(list.watched(), &mut memory) {
                alarm.ring_within(pause);
            }
        })?;
        Ok(shut_outs)
    }

    /// Returns when to look again, if nothing changes before that.
    fn keep(&self, list: Option<Arc<ShutOutList>>, memory: &mut Memory) -> Option<Duration> {
        let inventory = self.inventory.get();
        let bans: BTreeSet<_> = inventory.bans().collect();
        self.metrics.machines_file.set(Some(inventory.newest.digest()));
        self.metrics.bans.set(bans.len() as u64);
        // Until the Nodes are known, we cannot tell a master from a worker.
        let knows_nodes = self.nodes.is_complete();
        let has_all_it_can_get = (knows_nodes || self.extras.is_off(Extra::NodeWatch))
            && (list.is_some() || self.extras.is_off(Extra::ShutOut));
        if !has_all_it_can_get {
            return Some(RETRY_AFTER);
        }
        let (may_edit, list) = (knows_nodes && list.is_some(), list.unwrap_or_default());
        let targets = targets::find(&inventory, &self.nodes.index(), &list);
        self.report(&inventory, &targets, &list, memory);
        // The watch brings our own change a moment late. A plan made before that would take the old list for
        // another replica's objection to the change.
        if !may_edit || memory.replaced_version.as_ref() == Some(&list.resource_version) {
            return None;
        }

        let file = OwnFile { bans: &bans, is_settled: inventory.is_settled(), targets: &targets };
        let (planned, again) = memory.planner.plan(&list.entries, &file, Instant::now());
        if planned == list.entries {
            return again.map(|time| time.saturating_duration_since(Instant::now()));
        }
        match self.store(&list, &planned) {
            Ok(true) => {
                memory.planner.note_stored(&planned, Instant::now());
                memory.replaced_version = Some(list.resource_version.clone());
            }
            Ok(false) => {}
            Err(error) => {
                let message = format!("{error:#}");
                if !is_repetition(&std::mem::replace(&mut memory.last_error, message.clone()), &message) {
                    error!("cannot change the shut-out list, and will keep trying: {message}");
                }
            }
        }
        Some(RETRY_AFTER)
    }

    /// Returns false if another replica was first. The watch then brings its version.
    fn store(&self, before: &ShutOutList, planned: &Entries) -> Result<bool> {
        if before.resource_version.is_empty() {
            bail!("the ClusterRoleBinding {SHUT_OUT} is missing; run `node-authorizer grant`");
        }
        let mut after = before.clone();
        after.entries.clone_from(planned);
        let (path, deadline) = (format!("{BINDINGS}/{SHUT_OUT}"), Deadline::after(TIMEOUT));
        let reply = self.api.get().send("PATCH", &path, MERGE_PATCH, &after.to_patch(), deadline)?;
        if reply.status == 409 {
            return Ok(false);
        }
        reply.success()?;
        for (outcome, from, to) in [("shut-out", planned, &before.entries), ("lifted", &before.entries, planned)] {
            from.keys().filter(|entry| !to.contains_key(entry)).for_each(|entry| audit(entry, outcome));
        }
        Ok(true)
    }

    fn report(&self, inventory: &Inventory, targets: &Targets, list: &ShutOutList, memory: &mut Memory) {
        let missing = targets.wanted.iter().filter(|entry| !list.entries.contains_key(entry)).count();
        self.metrics.missing_shut_outs.set((missing + targets.masters.len() + targets.over_the_limit) as u64);
        self.metrics.shut_outs.set(list.names().len() as u64);

        let digest = inventory.newest.digest();
        if std::mem::replace(&mut memory.reviewed, digest) != digest {
            memory.reported_masters.clear();
            self.warn_of_mistakes(inventory, targets);
        }
        for ShutOut { name, ban } in targets.masters.difference(&memory.reported_masters) {
            if inventory.newest.bans().any(|in_the_file| in_the_file == *ban) {
                error!("the ban of {ban} does not shut {name} out, because it is a master");
            }
        }
        memory.reported_masters.clone_from(&targets.masters);
    }

    fn warn_of_mistakes(&self, inventory: &Inventory, targets: &Targets) {
        let in_the_file: BTreeSet<_> = inventory.newest.bans().collect();
        let unmatched: Vec<_> = targets.unmatched.iter().filter(|ban| in_the_file.contains(ban)).collect();
        for ban in unmatched.iter().take(MAX_WARNINGS_PER_LOAD) {
            let advice = match ban {
                Ban::Machine(identity) if !self.sources.contains(&identity.source()) => {
                    format!("and this server has no {} source", identity.source())
                }
                Ban::Machine(_) => "so it shuts nobody out; take the identity from the audit log (a certificate's \
                                    fingerprint is not one), or ban the node's name too"
                    .to_owned(),
                Ban::Name(_) => "and is read as a node name; a machine is banned as SOURCE:ID, in full".to_owned(),
            };
            warn!("the ban of {ban} matches no enrolment and no Node, {advice}");
        }
        if unmatched.len() > MAX_WARNINGS_PER_LOAD {
            warn!("{} more bans match no enrolment and no Node", unmatched.len() - MAX_WARNINGS_PER_LOAD);
        }
        if targets.over_the_limit > 0 {
            error!(
                "{} banned names are not shut out, because the list takes only {MAX_WITHOUT_A_NODE} that have no Node; \
                 remove the bans of machines whose certificates have expired",
                targets.over_the_limit
            );
        }
    }
}

fn audit(ShutOut { name, ban }: &ShutOut, outcome: &str) {
    audit::Line {
        event: "shut-out",
        machine: if let Ban::Machine(identity) = ban { Some(identity) } else { None },
        name: Some(name.as_str()),
        outcome,
        detail: Some(&format!("ban {ban}")),
        ..Default::default()
    }
    .write();
}
