//! Changing the shut-out list, and seeing that the API server acts on it.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::calls;
use super::cluster_file::ClusterFile;
use crate::base::random;
use crate::base::time::Deadline;
use crate::inventory::Machines;
use crate::kube::Api;
use crate::kube::node::Node;
use crate::kube::shut_out::{self, CLUSTER_ROLES, Cause, ROLE, ShutOut, ShutOutList};
use crate::protocol::{Ban, NodeName};

const TITLE: &str = "the shut-out list";
/// A change to the list takes milliseconds, and a new policy about a second.
const TIME_TO_TAKE_EFFECT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A server watches the list, so one whose file still has a ban puts the name back well within this.
const TIME_TO_PUT_BACK: Duration = Duration::from_secs(2);
const DRY_RUN_LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases?dryRun=All";
pub const NO_GRANT: &str = "the cluster does not have this release's grant; run `node-authorizer install`, \
                            or `node-authorizer grant` if the servers run outside pods";

pub fn read(api: &Api) -> Result<ShutOutList> {
    ShutOutList::read(api, calls::deadline())?.context(NO_GRANT)
}

/// The entries that the file's bans call for. A master is never shut out.
pub fn called_for(machines: &Machines, nodes: &[Node]) -> Vec<ShutOut> {
    let named: Vec<(NodeName, _)> = nodes.iter().filter_map(|node| Some((node.name.parse().ok()?, node))).collect();
    let entries = shut_out::called_for(
        &mut machines.bans(),
        &|key| machines.enrolled_by_key(key).map(|enrolled| enrolled.name),
        &mut named.iter().flat_map(|(name, node)| node.marks.iter().map(move |mark| (name, mark.holder.key))),
    );
    let masters: Vec<_> = named.iter().filter(|(_, node)| node.is_control_plane).map(|(name, _)| name).collect();
    entries.into_iter().filter(|entry| !masters.contains(&&entry.name)).collect()
}

/// Whether the ban matches a Node, a mark or an enrolment, or a machine that the list remembers. If not, it may be
/// mistyped.
pub fn is_matched(ban: &Ban, machines: &Machines, nodes: &[Node], list: &ShutOutList) -> bool {
    match ban {
        Ban::Name(name) => {
            nodes.iter().any(|node| node.name == name.as_str())
                || machines.has_name(name)
                || list.causes_of(name).any(|cause| matches!(cause, Cause::Machine(_)))
        }
        Ban::Machine(identity) => {
            let key = identity.key();
            nodes.iter().flat_map(|node| &node.marks).any(|mark| mark.holder.key == key)
                || machines.enrolled_by_key(key).is_some()
                || list.has_machine(key)
        }
    }
}

/// It adds all of them, or none.
pub fn add(api: &Api, entries: &[ShutOut]) -> Result<()> {
    calls::until_stored(TITLE, &mut || {
        let (mut list, mut has_changed) = (read(api)?, false);
        for entry in entries {
            has_changed |= list.add(entry.clone())?;
        }
        Ok(!has_changed || list.store(api, calls::deadline())?)
    })
}

/// Call this once the bans are in the cluster's file. A [`lift`] that read the file before then has either finished,
/// and is undone here, or finds that the list has a new version, and reads the file again.
pub fn add_despite_lifting(api: &Api, entries: &[ShutOut]) -> Result<()> {
    let new_version = json!({"metadata": {"annotations": {"node-authorizer/last-ban": random::number().to_string()}}});
    calls::patch(api, &format!("{CLUSTER_ROLES}/{ROLE}"), &new_version)?;
    add(api, entries)
}

/// Takes out these entries, but none whose ban is in the cluster's file. Returns those that it took out.
pub fn lift(api: &Api, is_lifted: &dyn Fn(&ShutOut) -> bool) -> Result<Vec<ShutOut>> {
    let mut lifted = Vec::new();
    calls::until_stored(TITLE, &mut || {
        let mut list = read(api)?;
        let machines = ClusterFile::read(api)?.map(|file| file.parse()).transpose()?.unwrap_or_default();
        lifted = list.remove(&|entry| is_lifted(entry) && !has_line(entry, &machines));
        Ok(lifted.is_empty() || list.store(api, calls::deadline())?)
    })?;
    Ok(lifted)
}

pub fn has_line(entry: &ShutOut, machines: &Machines) -> bool {
    match entry.cause {
        Cause::Name => machines.bans().any(|ban| matches!(ban, Ban::Name(name) if name == entry.name)),
        Cause::Machine(key) => machines.bans_key(key),
        Cause::ByHand => false,
    }
}

/// Fails if one of these entries comes back, or if a name that is off the list still cannot write.
pub fn confirm_lifted(api: &Api, lifted: &[ShutOut]) -> Result<()> {
    if lifted.is_empty() {
        return Ok(());
    }
    sleep(TIME_TO_PUT_BACK);
    let list = read(api)?;
    if let Some(ShutOut { name, .. }) = lifted.iter().find(|entry| list.entries().contains(entry)) {
        bail!(
            "{name} was shut out again at once, by another administrator or by a server whose own machines file \
             still bans it; take the ban out of every server's file, and run `node-authorizer unban {name}`"
        );
    }
    lifted.iter().filter(|entry| !list.has(&entry.name)).try_for_each(|entry| wait_until_allowed(api, &entry.name))
}

pub fn wait_until_allowed(api: &Api, name: &NodeName) -> Result<()> {
    wait_for(api, name, &[], &|refusal| refusal.is_none()).with_context(|| format!("cannot see that {name} can write"))
}

/// Of several policies that refuse, the API server names only one. That may be the one of version 0.2.
pub fn wait_until_refused(api: &Api, name: &NodeName) -> Result<()> {
    wait_for_policy(api, name, &[], "node-authorizer-")
}

/// The policy of version 0.2 lets a node with every right pass, so it cannot answer in the place of today's.
pub fn wait_until_refused_by_todays_policy(api: &Api, name: &NodeName) -> Result<()> {
    wait_for_policy(api, name, &["system:masters"], ROLE)
}

fn wait_for_policy(api: &Api, name: &NodeName, groups: &[&str], name_prefix: &str) -> Result<()> {
    let policy = format!("ValidatingAdmissionPolicy '{name_prefix}");
    let is_ours = |refusal: &str| refusal.contains(&policy) && refusal.contains("this node is banned");
    wait_for(api, name, groups, &|refusal| refusal.is_some_and(is_ours))
        .with_context(|| format!("cannot see that {name} is shut out"))
}

/// Tries the node's heartbeat in a dry run, which needs no Node, until the outcome is as wanted.
fn wait_for(api: &Api, name: &NodeName, groups: &[&str], is_wanted: &dyn Fn(Option<&str>) -> bool) -> Result<()> {
    let (deadline, lease) = (Deadline::after(TIME_TO_TAKE_EFFECT), json!({"metadata": {"name": name.as_str()}}));
    loop {
        let reply = calls::ask_as_node(api, name.as_str(), groups, DRY_RUN_LEASE, &lease)?;
        // Only a write that has passed admission finds out that the Lease exists.
        let refusal = if matches!(reply.status, 201 | 409) { None } else { Some(reply.text()?) };
        if is_wanted(refusal) {
            return Ok(());
        }
        let outcome = if refusal.is_some() { reply.complaint() } else { "it is allowed; is the grant whole?".into() };
        ensure!(deadline.pause(POLL_INTERVAL), "a dry run of its write gives: {outcome}");
    }
}
