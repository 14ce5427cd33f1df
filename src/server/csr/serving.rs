//! Approving kubelets' serving CSRs. What cannot be approved is left pending, because a kubelet that is denied
//! asks again every 32 seconds.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use ipnet::IpNet;
use log::warn;

use super::decision::{self, MAX_NAME_BYTES, TIMEOUT};
use super::serving_rules::{self, Vouched};
use crate::base::agenda::Agenda;
use crate::base::random;
use crate::base::sync::{Current, repeat};
use crate::base::time::Deadline;
use crate::identity::Whereabouts;
use crate::kube::objects::{Csr, LabelledNode, NODES, Node, SERVING_SIGNER};
use crate::kube::watch::Event;
use crate::kube::{Api, records};
use crate::pki::HostName;
use crate::protocol::binding::Holder;
use crate::protocol::{NodeName, Reason, Refusal};
use crate::server::admission;
use crate::server::inventory::Inventory;
use crate::server::nodes::{Nodes, ShutOuts};
use crate::server::ops::{Extra, Extras, Metrics, audit};
use crate::server::sources::Sources;

const THREADS: usize = 8;
/// Replicas begin at different moments, so that usually only one of them asks the cloud.
const LONGEST_FIRST_PAUSE_MILLISECONDS: u64 = 500;
/// A cloud or a Node can be late with an address, so a pending CSR is judged again, at ever longer intervals.
const FIRST_RETRY_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(1800);
const LONGEST_PAUSE_IN_AN_OUTAGE: Duration = Duration::from_secs(40);

pub struct ServingCsrsSettings {
    pub api: Current<Api>,
    pub inventory: Current<Inventory>,
    pub sources: Sources,
    pub nodes: Arc<Nodes>,
    pub shut_outs: Arc<ShutOuts>,
    pub extras: Arc<Extras>,
    pub metrics: Arc<Metrics>,
    pub networks: Vec<IpNet>,
}

pub struct ServingCsrs {
    settings: ServingCsrsSettings,
    /// By the CSR's name.
    pending: Arc<Agenda<Box<Pending>>>,
    /// When the last complete list began. A CSR that has not been seen pending since then is gone or decided.
    listed: Current<Instant>,
}

struct Pending {
    version: String,
    node: Option<NodeName>,
    /// The names that it asks for, or what is wrong with the request itself.
    asked: Result<Vec<HostName>, Refusal>,
    seen: Instant,
    due: Deadline,
    tries: u32,
    /// The last refusal that the audit log has, so that it is not written again.
    reported: Option<Refusal>,
}

impl ServingCsrs {
    pub fn start(settings: ServingCsrsSettings) -> Result<Arc<Self>> {
        let csrs = Arc::new(Self { settings, pending: Arc::default(), listed: Current::new(Instant::now()) });
        let (judge, watcher, mut watch) = (csrs.clone(), csrs.clone(), decision::watch(SERVING_SIGNER));
        csrs.pending.serve(
            "serving-approver",
            THREADS,
            Box::new(move |name, pending| judge.take_turn(name, pending)),
        )?;
        repeat("serving-watch", move || {
            watcher.settings.extras.wait_until_on(Extra::ServingCertificates);
            let began = Instant::now();
            watch.follow(&watcher.settings.api.get(), &mut |event: Event<Csr>| match event {
                Event::Listing | Event::Failed => {}
                Event::Listed => watcher.listed.set(began),
                Event::Present(csr) if csr.is_pending() && csr.metadata.name.len() <= MAX_NAME_BYTES => {
                    watcher.note(csr)
                }
                Event::Present(csr) | Event::Gone(csr) => drop(watcher.pending.cancel(&csr.metadata.name)),
            });
        })?;
        Ok(csrs)
    }

    pub fn note_new_inventory(&self) {
        for name in self.pending.keys() {
            if let Some(pending) = self.pending.cancel(&name) {
                self.judge_after(first_pause(), &name, pending);
            }
        }
    }

    fn note(&self, csr: Csr) {
        let Csr { metadata, spec, .. } = csr;
        let mut known = self.pending.cancel(&metadata.name);
        // Every list repeats the pending CSRs, and a kubelet can have a hundred. They keep their turn, so that we do
        // not ask the cloud about all of them at each list.
        if let Some(same) = known.take_if(|known| known.version == metadata.resource_version) {
            return self.judge_after(same.due.left(), &metadata.name, Pending { seen: Instant::now(), ..*same }.into());
        }
        let node = serving_rules::requester(&spec);
        let asked = node.as_ref().ok_or(anyhow!("it was not made by a node; approve it yourself if it is yours"));
        let asked = asked.and_then(|node| serving_rules::check_request(&spec, node));
        let (tries, reported) = known.map(|known| (known.tries, known.reported)).unwrap_or_default();
        let asked = asked.map_err(|error| Reason::BadCsr.because(error));
        let (seen, due) = (Instant::now(), Deadline::after(first_pause()));
        let pending = Pending { version: metadata.resource_version, node, asked, seen, due, tries, reported };
        self.pending.schedule(&metadata.name, pending.into(), due.left(), 0);
    }

    /// If the watch has brought the CSR again meanwhile, that newer one is left in place.
    fn judge_after(&self, pause: Duration, csr: &str, mut pending: Box<Pending>) {
        pending.due = Deadline::after(pause);
        self.pending.schedule_if_absent(csr, pending, pause, 0);
    }

    fn take_turn(&self, csr: &str, mut pending: Box<Pending>) {
        let ServingCsrsSettings { api, inventory, extras, metrics, nodes, .. } = &self.settings;
        extras.wait_until_on(Extra::ServingCertificates);
        if pending.seen < *self.listed.get() {
            return;
        }
        if !nodes.is_complete() {
            return self.judge_after(Duration::from_secs(1), csr, pending);
        }
        let (judged_with, deadline) = (inventory.get(), Deadline::after(TIMEOUT));
        let verdict = match (&pending.node, &pending.asked) {
            (Some(node), Ok(asked)) => self.judge(node, asked, &judged_with, deadline),
            (_, asked) => asked.clone().map(drop),
        };
        let message = "every name and address in the request is the node's own";
        let stored = verdict
            .and_then(|()| Ok(decision::store(&api.get(), csr, &pending.version, "Approved", message, deadline)?));
        let line = audit::Line {
            event: "serving-csr",
            id: Some(csr),
            name: pending.node.as_ref().map(NodeName::as_str),
            ..Default::default()
        };
        let refusal = match stored {
            Ok(false) => return,
            Ok(true) => {
                metrics.approved_serving_csrs.add_one();
                return audit::Line { outcome: "approved", ..line }.write();
            }
            Err(refusal) => refusal,
        };
        let mut pause = LONGEST_RETRY_PAUSE.min(FIRST_RETRY_PAUSE * 2_u32.pow(pending.tries.min(16)));
        if refusal.reason == Reason::Unavailable {
            pause = pause.min(LONGEST_PAUSE_IN_AN_OUTAGE);
            if pending.tries == 0 {
                warn!("cannot judge the serving CSR {csr}, and will keep trying: {}", refusal.detail);
            }
        } else if pending.reported.as_ref() != Some(&refusal) {
            metrics.pending_serving_csrs.add_one();
            audit::Line { outcome: "pending", refusal: Some(&refusal), ..line }.write();
            pending.reported = Some(refusal);
        }
        pending.tries += 1;
        let has_new_file = !Arc::ptr_eq(&judged_with, &inventory.get());
        self.judge_after(if has_new_file { Duration::ZERO } else { pause }, csr, pending);
    }

    fn judge(
        &self,
        name: &NodeName,
        asked: &[HostName],
        inventory: &Inventory,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        let ServingCsrsSettings { api, nodes, shut_outs, networks, .. } = &self.settings;
        let api = api.get();
        let reply = api.get(&format!("{NODES}/{name}"), deadline)?;
        let reply =
            reply.ok_or(Reason::UnprovenName.because(format!("there is no Node {name}; wait for it to register")))?;
        let (node, LabelledNode { metadata, .. }): (Node, _) = (reply.json()?, reply.json()?);
        let mut holders = records::marks(&metadata.labels, &metadata.annotations);
        holders.extend(nodes.unmarked_holders(name));

        let list = shut_outs.list(deadline)?;
        let check_not_banned = |machine| admission::check_not_banned(name, machine, inventory, &list);
        check_not_banned(None)?;
        holders.iter().try_for_each(|holder| check_not_banned(Some(holder.key)))?;
        let cloud = self.ask_the_cloud(name, &node, asked, &holders, deadline)?;
        check_not_banned(cloud.as_ref().and_then(|(machine, _)| machine.as_ref()).map(|holder| holder.key))?;

        let api_server = api.server_names();
        if api_server.is_empty() {
            return Err(anyhow!("the names in the API server's certificate are not known").into());
        }
        let other_owner = |address: IpAddr| {
            let lines = inventory.versions().flat_map(|machines| machines.names_with_address(address));
            nodes.with_address(address).into_iter().chain(lines).find(|other| other != name)
        };
        let belongs_to_a_master = |host: &HostName| match host {
            HostName::Ip(address) => nodes.with_address(*address).iter().any(|owner| nodes.is_master(owner)),
            HostName::Dns(dns) => dns.parse().is_ok_and(|owner| nodes.is_master(&owner)),
        };
        let line = inventory.enrolled_as(name);
        let vouched = Vouched {
            name,
            is_master: node.is_control_plane(),
            by_cloud: cloud.as_ref().map(|(_, names)| &names[..]),
            by_line: line.as_ref().map_or(&[], |line| line.addresses),
            networks,
            other_owner: &other_owner,
            api_server: &api_server,
            belongs_to_a_master: &belongs_to_a_master,
        };
        serving_rules::check_names(asked, &vouched)
    }

    /// The machine that a cloud has under this name, and its names. `None` for a node that is in no cloud of ours.
    fn ask_the_cloud(
        &self,
        name: &NodeName,
        node: &Node,
        asked: &[HostName],
        holders: &[Holder],
        deadline: Deadline,
    ) -> Result<Option<(Option<Holder>, Vec<HostName>)>> {
        let asked =
            asked.iter().filter_map(|host| if let HostName::Ip(address) = host { Some(*address) } else { None });
        let addresses: Vec<_> = asked.chain(node.status.ip_addresses()).collect();
        let whereabouts = Whereabouts { name, provider_id: &node.spec.provider_id, addresses: &addresses };
        let mut was_admitted_by_a_cloud = false;
        for running in self.settings.sources.all().iter().filter(|running| running.source.is_cloud) {
            let could_be_from_it =
                |holder: &Holder| holder.identity.as_ref().is_none_or(|it| it.source() == running.source.name);
            // A machine of another source does not get the addresses of a cloud machine with the same name.
            if !holders.is_empty() && !holders.iter().any(could_be_from_it) {
                continue;
            }
            was_admitted_by_a_cloud |= !holders.is_empty();
            let record =
                running.authorizer.look_up(&whereabouts, deadline).map_err(|it| anyhow!("{:#}", it.error()))?;
            if let Some(record) = record {
                let machine = Holder::of(&record.identity);
                if holders.is_empty() || holders.iter().any(|holder| holder.key == machine.key) {
                    return Ok(Some((Some(machine), record.names)));
                }
            }
        }
        // A node that a cloud admitted, but that the cloud does not show now, gets an empty list. With `None`, a
        // kubelet could give a false provider id and then claim any address in `--node-network`.
        Ok(was_admitted_by_a_cloud.then(|| (None, Vec::new())))
    }
}

fn first_pause() -> Duration {
    Duration::from_millis(random::number() % LONGEST_FIRST_PAUSE_MILLISECONDS)
}
