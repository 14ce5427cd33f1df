//! The machines file as the server applies it. What a new version adds counts at once. What it drops still
//! counts until the file has been quiet for a while, because the file may have been read half written. That cannot
//! happen to a ConfigMap, which kubelet updates by swapping a symbolic link.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use log::info;

use crate::base::sync::Current;
use crate::base::time::Deadline;
use crate::identity::check_identity;
use crate::inventory::{Enrolled, Machines};
use crate::protocol::{Ban, IdentityKey, NodeName};

const TIME_TO_SETTLE: Duration = Duration::from_secs(5);

/// The default is for a server with no machines file. It never settles, so that server removes no label.
#[derive(Default)]
pub struct Inventory {
    pub newest: Arc<Machines>,
    /// The last version that had settled, while `newest` has not.
    earlier: Option<Arc<Machines>>,
    /// The bans of every version since then that `newest` does not have.
    leaving: BTreeSet<Ban>,
    is_settled: bool,
}

/// Reads the file, and tells when it has settled.
pub struct InventoryFile {
    path: PathBuf,
    /// Where its symbolic links led when it was last read.
    target: Option<PathBuf>,
    pub inventory: Current<Inventory>,
    settles: Deadline,
}

impl Inventory {
    /// Only a settled inventory may remove a label.
    pub fn is_settled(&self) -> bool {
        self.is_settled
    }

    fn bans(&self) -> impl Iterator<Item = Ban> {
        self.newest.bans().chain(self.leaving.iter().cloned())
    }

    pub fn bans_machine(&self, key: IdentityKey) -> bool {
        self.newest.bans_key(key) || self.leaving.iter().any(|ban| matches!(ban, Ban::Machine(it) if it.key() == key))
    }

    /// Whether the name is banned, or is enrolled to a machine that is.
    pub fn bans_name(&self, name: &NodeName) -> bool {
        self.newest.bans_name(name)
            || self.leaving.contains(&Ban::Name(name.clone()))
            || self.enrolled_as(name).is_some_and(|enrolled| self.bans_machine(enrolled.key))
    }

    pub fn enrolled(&self, key: IdentityKey) -> Option<Enrolled<'_>> {
        self.versions().find_map(|machines| machines.enrolled_by_key(key))
    }

    pub fn enrolled_as(&self, name: &NodeName) -> Option<Enrolled<'_>> {
        self.versions().find_map(|machines| machines.enrolled_as(name))
    }

    /// A Node gets its taints only when it registers, so missing one for a moment would miss it for good.
    pub fn taints_for(&self, name: &NodeName) -> Vec<String> {
        let key_and_effect = |taint: &str| {
            let (start, effect) = taint.rsplit_once(':').unwrap_or_default();
            format!("{}:{effect}", start.split('=').next().unwrap_or_default())
        };
        let mut seen = BTreeSet::new();
        let taints = self.versions().flat_map(|machines| machines.taints_for(name));
        taints.filter(|taint| seen.insert(key_and_effect(taint))).collect()
    }

    pub fn versions(&self) -> impl Iterator<Item = &Arc<Machines>> {
        std::iter::once(&self.newest).chain(&self.earlier)
    }

    fn followed_by(&self, newest: Arc<Machines>) -> Self {
        let kept: BTreeSet<_> = newest.bans().collect();
        Self {
            earlier: Some(self.earlier.clone().unwrap_or(self.newest.clone())),
            leaving: self.bans().filter(|ban| !kept.contains(ban)).collect(),
            newest,
            is_settled: false,
        }
    }

    fn settled(&self) -> Self {
        Self { newest: self.newest.clone(), is_settled: true, ..Self::default() }
    }
}

impl InventoryFile {
    pub fn read(path: PathBuf) -> Result<Self> {
        let mut file = Self {
            target: path.canonicalize().ok(),
            path,
            inventory: Current::default(),
            settles: Deadline::after(TIME_TO_SETTLE),
        };
        file.reload().map(|_| file)
    }

    /// Returns whether the inventory has changed.
    pub fn reload(&mut self) -> Result<bool> {
        let (machines, before) = (Machines::read(&self.path, check_identity)?, self.inventory.get());
        info!("the machines file {}: {}", self.path.display(), machines.summary());
        let has_changed = machines.digest() != before.newest.digest();
        let was_swapped = std::mem::replace(&mut self.target, self.path.canonicalize().ok()) != self.target;
        if has_changed {
            self.inventory.set(before.followed_by(machines.into()));
            self.settles = Deadline::after(if was_swapped { Duration::ZERO } else { TIME_TO_SETTLE });
        }
        Ok(has_changed)
    }

    /// Call this often. `is_current` is false while the file on disk is broken or newer than what was read.
    /// Returns whether the inventory has changed.
    pub fn settle(&mut self, is_current: bool) -> bool {
        let before = self.inventory.get();
        match (before.is_settled, is_current) {
            (false, true) if self.settles.passed() => {
                before.leaving.iter().for_each(|ban| {
                    info!("the file no longer bans {ban}; a name that is shut out stays so until `unban`")
                });
                self.inventory.set(before.settled());
                true
            }
            (true, false) => {
                self.inventory.set(before.followed_by(before.newest.clone()));
                false
            }
            _ => false,
        }
    }
}

#[cfg(test)]
impl Inventory {
    /// A file that has settled.
    pub fn of(text: &str) -> Self {
        Self::default().then(text).settled()
    }

    pub fn then(&self, text: &str) -> Self {
        self.followed_by(Machines::parse(text, check_identity).unwrap().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Identity;

    #[test]
    fn what_a_version_drops_counts_until_it_has_settled() {
        let name = |text: &str| text.parse::<NodeName>().unwrap();
        let key = "aws:i-2".parse::<Identity>().unwrap().key();
        let whole = Inventory::of("aws:i-1 a gpu=old:NoSchedule slow:NoExecute\naws:i-2 b\nban aws:i-2\nban c");
        let half = whole.then("ban brief").then("ban new\nnode a gpu=new:NoSchedule");
        for banned in ["b", "c", "brief", "new"] {
            assert!(half.bans_name(&name(banned)), "{banned}");
        }
        assert!(half.bans_machine(key) && half.enrolled_as(&name("a")).is_some() && !half.is_settled());
        assert_eq!(half.taints_for(&name("a")), ["gpu=new:NoSchedule", "slow:NoExecute"]);

        let settled = half.settled();
        assert_eq!(settled.bans().collect::<Vec<_>>(), [Ban::Name(name("new"))]);
        assert!(!settled.bans_machine(key) && settled.enrolled(key).is_none());
        assert_eq!(settled.taints_for(&name("a")), ["gpu=new:NoSchedule"]);
    }
}
