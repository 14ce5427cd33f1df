//! The one rule by which the folder and the cluster are reconciled, so that nothing unseen is undone. No I/O here.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::settings::{Changes, Settings};
use crate::admin::cluster_file::ClusterFile;
use crate::admin::lines;
use crate::identity::check_identity;
use crate::inventory;
use crate::pki::Certificate;

/// Lines that can be compared and shown.
pub type Facts = BTreeSet<String>;

/// All that a run decides. The folder has one, the cluster has one, and the folder remembers a third.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct State {
    pub settings: Settings,
    /// Of our CAs and of the server.
    pub public_keys: Facts,
    pub machines: String,
}

/// The cluster as this folder's last run left it.
#[derive(Deserialize, Serialize)]
pub struct Seen {
    /// The uid of the namespace `kube-system`, which a restore of etcd keeps and a new cluster does not.
    pub cluster: String,
    pub url: String,
    pub run: String,
    pub version: Option<String>,
    /// Bans whose lines are gone, and whose nodes are still shut out.
    pub bans_to_lift: Facts,
    pub state: State,
}

impl Seen {
    /// After a restore of etcd, versions are given out again, so the run must be the same too.
    pub fn is_current(&self, file: &ClusterFile) -> bool {
        file.version == self.version && file.history.age_of(&self.run) == Some(0)
    }
}

impl State {
    /// All but the machines file, as it is recorded beside that.
    pub fn setup(&self) -> String {
        json!({"settings": self.settings, "public_keys": self.public_keys}).to_string()
    }

    /// A part that is missing altogether, as after `uninstall`, has not changed since it was seen.
    pub fn or(&self, seen: &Self) -> Self {
        Self {
            settings: if self.settings.image.is_empty() { seen } else { self }.settings.clone(),
            public_keys: if self.public_keys.is_empty() { seen } else { self }.public_keys.clone(),
            machines: if self.machines.trim().is_empty() { seen } else { self }.machines.clone(),
        }
    }

    /// Takes each part that only the cluster has changed. Never the keys, for they decide whom the node images trust.
    pub fn following(&self, cluster: &Self, seen: &Self, flags: &Changes) -> Self {
        let flags_agree = flags.applied_to(cluster.settings.clone()).values() == cluster.settings.values();
        let takes_settings = flags_agree && self.settings.values() == seen.settings.values();
        // Line by line, because git may have changed their ends.
        let takes_machines = self.machines.lines().eq(seen.machines.lines());
        Self {
            settings: if takes_settings { cluster } else { self }.settings.clone(),
            public_keys: self.public_keys.clone(),
            machines: if takes_machines { cluster } else { self }.machines.clone(),
        }
    }

    pub fn facts(&self) -> Facts {
        let mut facts = self.settings.facts();
        facts.extend(self.public_keys.clone());
        facts.extend(bans_and_enrolments(&self.machines));
        facts.extend(other_lines(&self.machines));
        facts
    }

    /// What a folder with no memory may undo: its own settings, and any line but a ban or an enrolment.
    pub fn presumably_seen(&self, cluster: &Self) -> Facts {
        &self.settings.facts() | &other_lines(&cluster.machines)
    }

    /// What replacing this state with another does, in the operator's words.
    pub fn changes_to(&self, new: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        for (drops, adds, facts) in [
            ("lifts the ban on", "bans", bans as fn(&str) -> Facts),
            ("drops the enrolment", "enrols", enrolments),
            ("drops the line", "adds the line", other_lines),
        ] {
            let (old, new) = (facts(&self.machines), facts(&new.machines));
            changes.extend(old.difference(&new).map(|fact| format!("{drops} {fact}")));
            changes.extend(new.difference(&old).map(|fact| format!("{adds} {fact}")));
        }
        let (old, new) = (self.settings.values(), new.settings.values());
        for (name, value) in new.iter().filter(|(name, value)| old.get(*name) != Some(value)) {
            let earlier = old.get(name).map(|earlier| format!(", from {earlier}")).unwrap_or_default();
            changes.push(format!("sets {name} to {value}{earlier}"));
        }
        changes.extend(old.keys().filter(|name| !new.contains_key(*name)).map(|name| format!("unsets {name}")));
        changes
    }
}

/// The changes of the cluster that applying the folder would undo. What the cluster lacks counts as removed only if it
/// `has_moved_on` from what was seen, and not, for example, after a restore of etcd.
pub fn undone(folder: &Facts, cluster: &Facts, seen: &Facts, has_moved_on: bool) -> Vec<String> {
    let added = cluster.difference(seen).filter(|fact| !folder.contains(*fact));
    let removed = seen.difference(cluster).filter(|fact| has_moved_on && folder.contains(*fact));
    let added = added.map(|fact| format!("only the cluster has: {fact}"));
    added.chain(removed.map(|fact| format!("the cluster no longer has: {fact}"))).collect()
}

/// `read` gives the certificates in the file of that name.
pub fn public_keys(read: &dyn Fn(&str) -> Result<Vec<Certificate>>) -> Result<Facts> {
    let mut keys: Facts = read("ca.pem")?.iter().map(authority).collect();
    keys.extend(read("server.pem")?.first().map(|leaf| format!("server.pem with the key {}", leaf.pin())));
    Ok(keys)
}

pub fn authority(certificate: &Certificate) -> String {
    format!("ca.pem with the CA {}", certificate.pin())
}

pub fn bans(machines: &str) -> Facts {
    lines::bans(machines).iter().map(ToString::to_string).collect()
}

fn enrolments(machines: &str) -> Facts {
    inventory::enrolments(machines, check_identity).map(|it| format!("{} {}", it.identity, it.name)).collect()
}

fn bans_and_enrolments(machines: &str) -> Facts {
    bans(machines).iter().map(|ban| format!("ban {ban}")).chain(enrolments(machines)).collect()
}

/// Those that say more than a plain ban or enrolment. Without remarks, and however they are spaced.
fn other_lines(machines: &str) -> Facts {
    let words =
        |line: &str| line.split('#').next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
    let plain = bans_and_enrolments(machines);
    machines.split(['\n', '\r']).map(words).filter(|line| !line.is_empty() && !plain.contains(line)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(machines: &str) -> State {
        State { machines: machines.to_owned(), ..State::default() }
    }

    #[test]
    fn only_what_the_folder_has_seen_may_be_undone() {
        for (folder, cluster, seen, has_moved_on, expected) in [
            ("b", "a", "a", true, ""),
            ("a\nc", "a\nb", "a", true, "only the cluster has: b"),
            ("a\r\n  b # why\r\nc", "a\nb", "a", true, ""),
            ("a\nb\nc", "a", "a\nb", true, "the cluster no longer has: b"),
            ("a\nb", "a", "a\nb", false, ""),
            ("a\nb", "a\nc", "a\nb", false, "only the cluster has: c"),
            ("aws:i-1 a x=2", "", "aws:i-1 a x=1", true, "the cluster no longer has: aws:i-1 a"),
        ] {
            let [folder, cluster, seen] = [folder, cluster, seen].map(|machines| state(machines).facts());
            assert_eq!(undone(&folder, &cluster, &seen, has_moved_on).join(";"), expected);
        }
    }

    #[test]
    fn a_bad_line_hides_no_ban() {
        let changes = state("ban a\nbna b\n").changes_to(&state("ban c"));
        assert_eq!(changes, ["lifts the ban on a", "bans c", "drops the line bna b"]);
    }
}
