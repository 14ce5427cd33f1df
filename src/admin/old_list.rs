//! The shut-out list of version 0.2, which is the subjects of a ClusterRoleBinding, and its move to today's.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Say, calls, shut_outs};
use crate::kube::Api;
use crate::kube::manifest::ADMISSION;
use crate::kube::shut_out::{Cause, ShutOut, ShutOutList};
use crate::protocol::{Ban, NodeName};

const NAME: &str = "node-authorizer-shut-out";
const RBAC: &str = "rbac.authorization.k8s.io/v1";
/// We see only one API server. Each of the others loads new policies once a second.
const TIME_FOR_OTHER_API_SERVERS: Duration = Duration::from_secs(2);

/// The ClusterRoleBinding, or `Null`.
pub struct OldList(Value);

fn path() -> String {
    format!("/apis/{RBAC}/clusterrolebindings/{NAME}")
}

impl OldList {
    pub fn read(api: &Api) -> Result<Self> {
        calls::get(api, &path()).map(Self)
    }

    /// A note, `node-authorizer:STATE:NAME:BAN`, says why a node is listed. A node without one was added by hand.
    pub fn entries(&self) -> Vec<ShutOut> {
        let note = |subject: &Value| {
            let (_state, rest) = subject["name"].as_str()?.strip_prefix("node-authorizer:")?.split_once(':')?;
            let (name, ban) = rest.split_once(':')?;
            let cause = match ban.parse().ok()? {
                Ban::Name(_) => Cause::Name,
                Ban::Machine(identity) => Cause::Machine(identity.key()),
            };
            Some(ShutOut { name: name.parse().ok()?, cause })
        };
        let subjects = calls::items(&self.0["subjects"]);
        let names: Vec<_> = subjects.iter().filter_map(node_of).collect();
        let mut entries: Vec<_> = subjects.iter().filter_map(note).filter(|it| names.contains(&it.name)).collect();
        for name in names {
            if entries.iter().all(|entry| entry.name != name) {
                entries.push(ShutOut { name, cause: Cause::ByHand });
            }
        }
        entries
    }

    /// Today's list holds only names. The old policy looked only at nodes, so other users never mattered.
    pub fn groups(&self) -> Vec<&Value> {
        calls::items(&self.0["subjects"]).iter().filter(|subject| subject["kind"] == "Group").collect()
    }
}

fn node_of(subject: &Value) -> Option<NodeName> {
    subject["name"].as_str().filter(|_| subject["kind"] == "User")?.strip_prefix("system:node:")?.parse().ok()
}

/// Every shut-out, for showing. Until it is carried over, the old list holds too.
pub fn merged_with_todays(api: &Api) -> Result<ShutOutList> {
    let mut list = ShutOutList::read(api, calls::deadline())?.unwrap_or_default();
    let old_entries = OldList::read(api)?.entries();
    old_entries.into_iter().try_for_each(|entry| list.add(entry).map(drop)).map(|()| list)
}

/// Call this once today's grant is applied, which takes the old list away from the servers.
pub fn carry_over(api: &Api, say: Say) -> Result<()> {
    calls::until_stored(NAME, &mut || {
        let old = OldList::read(api)?;
        let Some(version) = old.0["metadata"].get("resourceVersion") else { return Ok(true) };
        let (entries, groups) = (old.entries(), old.groups());
        if !entries.is_empty() {
            shut_outs::add(api, &entries)?;
            entries.iter().try_for_each(|entry| shut_outs::wait_until_refused_by_todays_policy(api, &entry.name))?;
            sleep(TIME_FOR_OTHER_API_SERVERS);
        }
        // This fails if a server has added a name since we read the list.
        let rest = json!({"metadata": {"resourceVersion": version}, "subjects": groups});
        if !calls::patch(api, &path(), &rest)? {
            return Ok(false);
        }
        entries.iter().for_each(|entry| say(&format!("carried over the shut-out of {}", entry.name)));
        let Some(group) = groups.first() else { return remove(api, say).map(|()| true) };
        say(&format!(
            "the policy {NAME} stays, because it shuts out the group {}, and today's list takes only names; \
             ban its nodes, take it out of the ClusterRoleBinding {NAME}, and run this again",
            group["name"]
        ));
        Ok(true)
    })
    .context("the shut-outs of version 0.2 still hold, but are not carried over")
}

/// The list goes last, so that the next run finishes one that was cut short.
pub fn remove(api: &Api, say: Say) -> Result<()> {
    for (group, resource, suffix) in [
        (ADMISSION, "validatingadmissionpolicybindings", ""),
        (ADMISSION, "validatingadmissionpolicybindings", "-list"),
        (ADMISSION, "validatingadmissionpolicies", ""),
        (ADMISSION, "validatingadmissionpolicies", "-list"),
        (RBAC, "clusterroles", ""),
        (RBAC, "clusterrolebindings", ""),
    ] {
        if calls::delete(api, &format!("/apis/{group}/{resource}/{NAME}{suffix}"))? {
            say(&format!("removed {resource}/{NAME}{suffix}, of version 0.2"));
        }
    }
    Ok(())
}
