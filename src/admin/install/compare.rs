//! Comparing the folder with the cluster, and with the cluster as the folder last saw it.

use std::collections::BTreeSet;

use crate::identity::check_identity;
use crate::inventory::{self, Machines};
use crate::pki::Certificate;

/// A machines file, settings or keys, as lines that can be compared and shown.
pub type Facts = BTreeSet<String>;

/// The changes of the cluster that applying the folder would undo. What the cluster lacks counts as removed only if it
/// `has_moved_on` from what was seen, and not, for example, after a restore of etcd.
pub fn undone(folder: &Facts, cluster: &Facts, seen: &Facts, has_moved_on: bool) -> Vec<String> {
    let added = cluster.difference(seen).filter(|fact| !folder.contains(*fact));
    let removed = seen.difference(cluster).filter(|fact| has_moved_on && folder.contains(*fact));
    let added = added.map(|fact| format!("only the cluster has: {fact}"));
    added.chain(removed.map(|fact| format!("the cluster no longer has: {fact}"))).collect()
}

/// Without remarks, and however they are spaced.
pub fn lines(machines: &str) -> Facts {
    let words =
        |line: &str| line.split('#').next().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
    machines.split(['\n', '\r']).map(words).filter(|line| !line.is_empty()).collect()
}

/// Line by line, so that an error in one hides no ban in another.
pub fn bans(machines: &str) -> Facts {
    let parsed = machines.lines().filter_map(|line| Machines::parse(line, check_identity).ok());
    parsed.flat_map(|line| line.bans().map(|ban| ban.to_string()).collect::<Vec<_>>()).collect()
}

pub fn enrolments(machines: &str) -> Facts {
    inventory::enrolments(machines, check_identity).map(|it| format!("{} {}", it.identity, it.name)).collect()
}

pub fn bans_and_enrolments(machines: &str) -> Facts {
    bans(machines).iter().map(|ban| format!("ban {ban}")).chain(enrolments(machines)).collect()
}

pub fn public_keys(authorities: &[Certificate], server: &[Certificate]) -> Facts {
    let server = server.first().map(|leaf| format!("server.pem with the key {}", leaf.pin()));
    authorities.iter().map(|authority| format!("ca.pem with the CA {}", authority.pin())).chain(server).collect()
}

/// What replacing one machines file with another does, in the operator's words.
pub fn describe(old: &str, new: &str) -> Vec<String> {
    let others = |text: &str| &lines(text) - &bans_and_enrolments(text);
    let kinds = [
        ("lifts the ban on", "bans", bans(old), bans(new)),
        ("drops the enrolment", "enrols", enrolments(old), enrolments(new)),
        ("drops the line", "adds the line", others(old), others(new)),
    ];
    let mut changes = Vec::new();
    for (drops, adds, old, new) in kinds {
        changes.extend(old.difference(&new).map(|fact| format!("{drops} {fact}")));
        changes.extend(new.difference(&old).map(|fact| format!("{adds} {fact}")));
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_folder_has_seen_may_be_undone() {
        for (folder, cluster, seen, has_moved_on, expected) in [
            ("b", "a", "a", true, ""),
            ("a\nc", "a\nb", "a", true, "only the cluster has: b"),
            ("a\r\n  b # why\r\nc", "a\nb", "a", true, ""),
            ("a\nb\nc", "a", "a\nb", true, "the cluster no longer has: b"),
            ("a\nb", "a", "a\nb", false, ""),
            ("a\nb", "a\nc", "a\nb", false, "only the cluster has: c"),
        ] {
            assert_eq!(undone(&lines(folder), &lines(cluster), &lines(seen), has_moved_on).join(";"), expected);
        }
    }

    #[test]
    fn a_bad_line_hides_no_ban() {
        assert_eq!(describe("ban a\nbna b\n", "ban c"), ["lifts the ban on a", "bans c", "drops the line bna b"]);
    }
}
