//! Watching the Nodes, and giving each its marks and labels.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result};
use log::{debug, warn};

use super::index::{Index, LabelState};
use super::patch::{self, Labels, Wanted};
use crate::base::agenda::Agenda;
use crate::base::random;
use crate::base::sync::{Alarm, Current, lock, repeat};
use crate::base::time::Deadline;
use crate::kube::objects::{LabelledNode, NODES};
use crate::kube::watch::{Event, Watch};
use crate::kube::{Api, MERGE_PATCH, records};
use crate::protocol::binding::Holder;
use crate::protocol::{IdentityKey, NodeName};
use crate::server::inventory::Inventory;
use crate::server::ops::{Extra, Extras};

const THREADS: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(300);
/// It keeps us from racing against another program that wants the same label.
const BEFORE_RESTORING: Duration = Duration::from_secs(1);
/// Kubernetes takes about a minute to bring a new machines file to every replica.
pub(super) const FILES_AGREE_WITHIN: Duration = Duration::from_secs(120);

pub struct NodesSettings {
    pub api: Current<Api>,
    pub inventory: Current<Inventory>,
    pub extras: Arc<Extras>,
    /// Only serving certificates need the Nodes' addresses. Without them, only metadata is watched.
    pub needs_addresses: bool,
    pub on_registration: Box<dyn Fn(&NodeName) + Send + Sync>,
}

pub struct Nodes {
    settings: NodesSettings,
    index: Mutex<Index>,
    /// By the Node's name. The value counts the failed tries.
    updates: Arc<Agenda<u32>>,
    /// Rings when who is to be shut out may have changed.
    pub(super) bans_alarm: Arc<Alarm>,
}

impl Nodes {
    pub fn start(settings: NodesSettings) -> Result<Arc<Self>> {
        let part = if settings.needs_addresses { crate::kube::Part::Whole } else { crate::kube::Part::Metadata };
        let mut watch = Watch::new(NODES.to_owned(), part);
        let nodes =
            Arc::new(Self { settings, index: Mutex::default(), updates: Arc::default(), bans_alarm: Arc::default() });
        let (watcher, updater) = (nodes.clone(), nodes.clone());
        repeat("node-watch", move || {
            watcher.settings.extras.wait_until_on(Extra::NodeWatch);
            watch.follow(&watcher.settings.api.get(), &mut |event| watcher.handle(event));
        })?;
        let update = move |name: &str, failures| updater.update_or_retry(name, failures);
        nodes.updates.serve("node-updater", THREADS, Box::new(update)).map(|()| nodes)
    }

    /// Notes that a machine may have a certificate for this name.
    pub fn note_admission(&self, name: &NodeName, holder: Holder, cri_socket: Option<String>) {
        let machine = holder.key;
        if self.index().admit(name, holder, cri_socket) {
            self.updates.schedule_within(name.as_str(), 0, Duration::ZERO);
        }
        if self.settings.inventory.get().bans_machine(machine) {
            self.bans_alarm.ring();
        }
    }

    pub fn note_new_inventory(&self) {
        self.bans_alarm.ring();
        let (inventory, index) = (self.settings.inventory.get(), self.index());
        for name in
            index.names().filter(|name| index.label_state(name, &inventory.labels_for(name)) != LabelState::Right)
        {
            // In a random order, so that replicas rarely work on the same Node.
            self.updates.schedule(name.as_str(), 0, Duration::ZERO, random::number());
        }
    }

    pub fn is_complete(&self) -> bool {
        self.index().is_complete
    }

    pub fn is_master(&self, name: &NodeName) -> bool {
        self.index().is_master(name)
    }

    pub fn is_marked(&self, name: &NodeName, machine: IdentityKey) -> bool {
        self.index().is_marked(name, machine)
    }

    /// The marks that the Node is still to get.
    pub fn unmarked_holders(&self, name: &NodeName) -> Vec<Holder> {
        self.index().unmarked(name).map(|unmarked| unmarked.holders.clone()).unwrap_or_default()
    }

    pub fn with_address(&self, address: IpAddr) -> Vec<NodeName> {
        self.index().with_address(address).cloned().collect()
    }

    pub(super) fn index(&self) -> MutexGuard<'_, Index> {
        lock(&self.index)
    }

    fn handle(&self, event: Event<LabelledNode>) {
        match event {
            Event::Listing => self.index().begin_list(),
            Event::Failed => {}
            Event::Listed => {
                self.index().end_list();
                self.bans_alarm.ring();
            }
            Event::Present(node) => {
                if let Ok(name) = node.metadata.name.parse() {
                    self.note_node(&name, &node);
                }
            }
            Event::Gone(LabelledNode { metadata, .. }) => {
                if let Ok(name) = metadata.name.parse() {
                    self.index().remove(&name, &records::marks(&metadata.labels, &metadata.annotations));
                    self.updates.cancel(name.as_str());
                }
            }
        }
    }

    fn note_node(&self, name: &NodeName, node: &LabelledNode) {
        let (inventory, mut index) = (self.settings.inventory.get(), self.index());
        let change = index.update(name, node);
        let pause = match index.label_state(name, &inventory.labels_for(name)) {
            _ if change.is_new && index.unmarked(name).is_some() => Some(Duration::ZERO),
            LabelState::Right => None,
            _ if change.is_new => Some(Duration::ZERO),
            LabelState::Edited => Some(BEFORE_RESTORING),
            // Our file may be the older one. Undoing the other replica's work at once would start a fight.
            LabelState::FromAnotherFile => Some(FILES_AGREE_WITHIN),
        };
        drop(index);
        if let Some(pause) = pause {
            self.updates.schedule_within(name.as_str(), 0, pause);
        }
        if change.is_new {
            (self.settings.on_registration)(name);
        }
        if change.bears_on_bans && inventory.bans().next().is_some() {
            self.bans_alarm.ring_within(Duration::from_millis(200));
        }
    }

    fn update_or_retry(&self, name: &str, failures: u32) {
        self.settings.extras.wait_until_on(Extra::NodeUpdates);
        let Err(error) = name.parse().and_then(|name| self.update(&name)) else { return };
        // One failure is usually a conflict with the kubelet, which is no cause for concern.
        if failures == 2 {
            warn!("cannot update the Node {name}, and will keep trying: {error:#}");
        }
        let pause = LONGEST_RETRY_PAUSE.min(FIRST_RETRY_PAUSE * 2_u32.pow(failures.min(16)));
        self.updates.schedule_within(name, failures + 1, pause);
    }

    fn update(&self, name: &NodeName) -> Result<()> {
        let (api, inventory, deadline) =
            (self.settings.api.get(), self.settings.inventory.get(), Deadline::after(TIMEOUT));
        let labels = inventory.labels_for(name);
        let (unmarked, label_state) = {
            let index = self.index();
            (index.unmarked(name).cloned(), index.label_state(name, &labels))
        };
        let has_label_work = label_state != LabelState::Right && (inventory.is_settled() || !labels.is_empty());
        if unmarked.is_none() && !has_label_work {
            return Ok(());
        }
        let path = format!("{NODES}/{name}");
        let Some(reply) = api.get(&path, deadline)? else { return Ok(()) };
        let (node, unmarked) = (reply.json::<LabelledNode>()?.metadata, unmarked.unwrap_or_default());
        let send = |wanted: &Wanted| match patch::for_node(&node, wanted) {
            Some(patch) => api.send("PATCH", &path, MERGE_PATCH, &patch, deadline)?.success().map(drop),
            None => Ok(()),
        };
        let (marks, cri_socket) = (&unmarked.holders[..], unmarked.cri_socket.as_deref());
        let outcome = send(&Wanted { marks, cri_socket, labels, may_remove_labels: inventory.is_settled() });
        if outcome.is_err() {
            // A kubelet can make that patch fail, by filling its annotations or by changing its Node all the time.
            // So we send the mark labels alone, which it cannot block in those ways.
            let bare: Vec<_> = marks.iter().map(|holder| Holder::new(holder.key, None)).collect();
            let only_marks = Wanted { marks: &bare, cri_socket: None, labels: Labels::new(), may_remove_labels: false };
            send(&only_marks).context("cannot mark it")?;
        }
        outcome?;
        self.index().note_marked(name, &unmarked);
        debug!("updated the Node {name}");
        Ok(())
    }
}
