//! The few bytes that the server remembers of each Node, and of admissions that are not on a Node yet.
//! Nothing here does I/O.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

use super::patch::{Labels, recorded_labels};
use crate::kube::objects::LabelledNode;
use crate::kube::records;
use crate::protocol::binding::Holder;
use crate::protocol::{IdentityKey, NodeName};

/// Past this, the older half is forgotten. Machines that never register and deleted Nodes would pile up otherwise.
const MAX_UNMARKED_NAMES: usize = 6000;
const MAX_ADDRESSES_PER_NODE: usize = 64;

#[derive(Default)]
pub struct Index {
    nodes: HashMap<NodeName, Known>,
    unmarked: HashMap<NodeName, Unmarked>,
    /// Counts the lists, so that a Node which the last one did not show can be dropped.
    lists: u32,
    admissions: u64,
    /// Whether a list has ever been completed.
    pub is_complete: bool,
}

struct Known {
    /// The hash of the Node's uid.
    uid: u64,
    marks: Box<[IdentityKey]>,
    addresses: Box<[IpAddr]>,
    /// The hash of the labels that a server has set.
    recorded_labels: u64,
    has_recorded_labels: bool,
    is_master: bool,
    seen_in_list: u32,
}

/// The machines that hold a certificate for a name, and that its Node is still to be marked with.
#[derive(Clone, Default, PartialEq)]
pub struct Unmarked {
    pub holders: Vec<Holder>,
    pub cri_socket: Option<String>,
    sequence: u64,
}

/// How a Node's labels compare with this replica's machines file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LabelState {
    Right,
    /// Somebody has changed or removed a label that the file gives.
    Edited,
    /// They were set from another version of the file, or not at all.
    FromAnotherFile,
}

pub struct Change {
    pub is_new: bool,
    /// Whether its marks or its role have changed, which can change who is shut out.
    pub bears_on_bans: bool,
}

impl Index {
    pub fn begin_list(&mut self) {
        self.lists = self.lists.wrapping_add(1);
    }

    pub fn end_list(&mut self) {
        let gone = self.nodes.iter().filter(|(_, known)| known.seen_in_list != self.lists);
        for name in gone.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.remove(&name, &[]);
        }
        self.is_complete = true;
    }

    pub fn update(&mut self, name: &NodeName, node: &LabelledNode) -> Change {
        let (metadata, recorded) = (&node.metadata, recorded_labels(&node.metadata));
        let known = Known {
            uid: hash(&metadata.uid),
            marks: records::marks(&metadata.labels, &metadata.annotations).iter().map(|holder| holder.key).collect(),
            addresses: node.status.ip_addresses().take(MAX_ADDRESSES_PER_NODE).collect(),
            recorded_labels: hash(&recorded),
            has_recorded_labels: recorded.iter().all(|(key, value)| metadata.labels.get(key) == Some(value)),
            is_master: node.is_control_plane(),
            seen_in_list: self.lists,
        };
        // The Node was deleted and made again while our watch was down.
        if self.nodes.get(name).is_some_and(|before| before.uid != known.uid) {
            self.remove(name, &[]);
        }
        let before = self.nodes.get(name);
        let is_same = before.is_some_and(|before| before.marks == known.marks && before.is_master == known.is_master);
        let change = Change { is_new: before.is_none(), bears_on_bans: !is_same };
        self.nodes.insert(name.clone(), known);
        change
    }

    /// A deleted Node's kubelet still has its certificate, so a new Node of that name gets the same marks.
    /// `last_marks` adds their identities, which the index does not keep.
    pub fn remove(&mut self, name: &NodeName, last_marks: &[Holder]) {
        let remembered = self.nodes.remove(name).map(|known| known.marks).unwrap_or_default();
        let remembered = remembered.iter().map(|key| Holder::new(*key, None));
        for holder in last_marks.iter().cloned().chain(remembered) {
            self.admit(name, holder, None);
        }
    }

    /// Returns whether the Node needs a change for it.
    pub fn admit(&mut self, name: &NodeName, holder: Holder, cri_socket: Option<String>) -> bool {
        if cri_socket.is_none() && self.is_marked(name, holder.key) {
            return false;
        }
        if self.unmarked.len() >= MAX_UNMARKED_NAMES {
            let mut sequences: Vec<_> = self.unmarked.values().map(|unmarked| unmarked.sequence).collect();
            let middle = *sequences.select_nth_unstable(MAX_UNMARKED_NAMES / 2).1;
            self.unmarked.retain(|_, unmarked| unmarked.sequence >= middle);
        }
        self.admissions += 1;
        let unmarked = self.unmarked.entry(name.clone()).or_default();
        unmarked.sequence = self.admissions;
        unmarked.cri_socket = cri_socket.or(unmarked.cri_socket.take());
        if unmarked.holders.iter().all(|other| other.key != holder.key) {
            unmarked.holders.reserve_exact(1);
            unmarked.holders.push(holder);
        }
        self.nodes.contains_key(name)
    }

    pub fn unmarked(&self, name: &NodeName) -> Option<&Unmarked> {
        self.unmarked.get(name)
    }

    /// Call this once the Node has these marks. The watch may show that only later, so they are noted here too.
    pub fn note_marked(&mut self, name: &NodeName, done: &Unmarked) {
        let Some(known) = self.nodes.get_mut(name).filter(|_| self.unmarked.get(name) == Some(done)) else { return };
        let added = done.holders.iter().map(|holder| holder.key).filter(|key| !known.marks.contains(key));
        known.marks = known.marks.iter().copied().chain(added).collect();
        self.unmarked.remove(name);
    }

    pub fn label_state(&self, name: &NodeName, wanted: &Labels) -> LabelState {
        match self.nodes.get(name) {
            Some(known) if known.recorded_labels != hash(wanted) => LabelState::FromAnotherFile,
            Some(known) if !known.has_recorded_labels => LabelState::Edited,
            _ => LabelState::Right,
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &NodeName> {
        self.nodes.keys()
    }

    pub fn has(&self, name: &NodeName) -> bool {
        self.nodes.contains_key(name)
    }

    pub fn is_master(&self, name: &NodeName) -> bool {
        self.nodes.get(name).is_some_and(|known| known.is_master)
    }

    pub fn is_marked(&self, name: &NodeName, machine: IdentityKey) -> bool {
        self.nodes.get(name).is_some_and(|known| known.marks.contains(&machine))
    }

    /// Each name, with each machine that was admitted under it.
    pub fn holders(&self) -> impl Iterator<Item = (&NodeName, IdentityKey)> {
        let marked = self.nodes.iter().flat_map(|(name, known)| known.marks.iter().map(move |key| (name, *key)));
        let unmarked =
            self.unmarked.iter().flat_map(|(name, it)| it.holders.iter().map(move |holder| (name, holder.key)));
        marked.chain(unmarked)
    }

    /// It finds none unless the Nodes are watched with their status.
    pub fn with_address(&self, address: IpAddr) -> impl Iterator<Item = &NodeName> {
        self.nodes.iter().filter(move |(_, known)| known.addresses.contains(&address)).map(|(name, _)| name)
    }
}

fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kube::records::{LABELS_ANNOTATION, MARK_LABEL};

    fn name(text: &str) -> NodeName {
        text.parse().unwrap()
    }

    fn holder() -> Holder {
        Holder::of(&"aws:i-1".parse().unwrap())
    }

    #[test]
    fn a_mark_outlives_its_node_also_if_only_a_list_shows_the_deletion() {
        let marked = json!({"metadata": {"labels": {format!("{MARK_LABEL}{}", holder().key): ""}}});
        let mut index = Index::default();
        index.update(&name("a"), &serde_json::from_value(marked).unwrap());
        assert!(!index.admit(&name("a"), holder(), None), "it has the mark already");
        index.begin_list();
        index.end_list();
        assert!(!index.has(&name("a")));
        assert_eq!(index.holders().collect::<Vec<_>>(), [(&name("a"), holder().key)]);
    }

    #[test]
    fn a_mark_outlives_a_node_that_was_replaced_unseen() {
        let marked = json!({"metadata": {"uid": "1", "labels": {format!("{MARK_LABEL}{}", holder().key): ""}}});
        let mut index = Index::default();
        for node in [marked, json!({"metadata": {"uid": "2"}})] {
            assert!(index.update(&name("a"), &serde_json::from_value(node).unwrap()).is_new);
        }
        assert_eq!(index.unmarked(&name("a")).unwrap().holders, [Holder::new(holder().key, None)]);
    }

    #[test]
    fn an_admission_during_a_patch_is_not_lost() {
        let mut index = Index::default();
        index.update(&name("a"), &LabelledNode::default());
        assert!(index.admit(&name("a"), holder(), None));
        let patched = index.unmarked(&name("a")).cloned().unwrap();
        index.admit(&name("a"), Holder::of(&"aws:i-2".parse().unwrap()), None);
        index.note_marked(&name("a"), &patched);
        let both = index.unmarked(&name("a")).cloned().unwrap();
        index.note_marked(&name("a"), &both);
        assert_eq!((index.holders().count(), index.unmarked(&name("a")).is_none()), (2, true));
    }

    #[test]
    fn the_oldest_admissions_without_a_node_are_forgotten() {
        let mut index = Index::default();
        (0..=MAX_UNMARKED_NAMES).for_each(|number| _ = index.admit(&name(&format!("n{number}")), holder(), None));
        let remembered = [0, 2999, 3000, 6000].map(|number| index.unmarked(&name(&format!("n{number}"))).is_some());
        assert_eq!(remembered, [false, false, true, true]);
    }

    #[test]
    fn an_edited_label_is_told_from_another_replicas_work() {
        let wanted = Labels::from([("a".to_owned(), "1".to_owned())]);
        for (value, record, expected) in [
            ("1", "a=1", LabelState::Right),
            ("2", "a=1", LabelState::Edited),
            ("2", "a=2", LabelState::FromAnotherFile),
        ] {
            let node = json!({"metadata": {"labels": {"a": value}, "annotations": {LABELS_ANNOTATION: record}}});
            let mut index = Index::default();
            index.update(&name("a"), &serde_json::from_value(node).unwrap());
            assert_eq!(index.label_state(&name("a"), &wanted), expected);
        }
    }
}
