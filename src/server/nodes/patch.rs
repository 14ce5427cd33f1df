//! What to change on a Node, so that it has its marks and the labels that the machines file gives it.
//! Nothing here does I/O.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::kube::objects::LabelledMetadata;
use crate::kube::records::{CRI_SOCKET_ANNOTATION, LABELS_ANNOTATION, MARK_ANNOTATION, MARK_LABEL};
use crate::protocol::binding::Holder;

pub type Labels = BTreeMap<String, String>;

pub struct Wanted<'a> {
    pub marks: &'a [Holder],
    pub cri_socket: Option<&'a str>,
    pub labels: Labels,
    /// False while the file may be half written.
    pub may_remove_labels: bool,
}

/// The labels that a server has set on the Node. No others are ever removed.
pub fn recorded_labels(node: &LabelledMetadata) -> Labels {
    let pairs = node.annotations.get(LABELS_ANNOTATION).into_iter().flat_map(|record| record.split(','));
    pairs.filter_map(|pair| pair.split_once('=')).map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

/// A merge patch, or `None` if the Node is as it should be.
pub fn for_node(node: &LabelledMetadata, wanted: &Wanted) -> Option<Value> {
    let recorded = recorded_labels(node);
    let mut ours = if wanted.may_remove_labels { Labels::new() } else { recorded.clone() };
    ours.extend(wanted.labels.clone());

    let (mut labels, mut annotations) = (Edits::of(&node.labels), Edits::of(&node.annotations));
    recorded.keys().filter(|key| !ours.contains_key(*key)).for_each(|dropped| labels.set(dropped, None));
    wanted.labels.iter().for_each(|(key, value)| labels.set(key, Some(value)));
    let record = ours.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",");
    annotations.set(LABELS_ANNOTATION, Some(record.as_str()).filter(|record| !record.is_empty()));
    // Two replicas with different files could otherwise leave a label that no record lists.
    let version = (!annotations.changes.is_empty()).then_some(&node.resource_version);

    for Holder { key, identity } in wanted.marks {
        labels.set(&format!("{MARK_LABEL}{key}"), Some(""));
        if let Some(identity) = identity {
            annotations.set(&format!("{MARK_ANNOTATION}{key}"), Some(identity.as_str()));
        }
    }
    if wanted.cri_socket.is_some() {
        annotations.set(CRI_SOCKET_ANNOTATION, wanted.cri_socket);
    }
    if labels.changes.is_empty() && annotations.changes.is_empty() {
        return None;
    }
    let mut patch = json!({"metadata": {"labels": labels.changes, "annotations": annotations.changes}});
    if let Some(version) = version {
        patch["metadata"]["resourceVersion"] = version.as_str().into();
    }
    Some(patch)
}

/// The changes to a map of labels or annotations. In a merge patch, null removes a key.
struct Edits<'a> {
    present: &'a Labels,
    changes: Map<String, Value>,
}

impl<'a> Edits<'a> {
    fn of(present: &'a Labels) -> Self {
        Self { present, changes: Map::new() }
    }

    fn set(&mut self, key: &str, value: Option<&str>) {
        if self.present.get(key).map(String::as_str) != value {
            self.changes.insert(key.to_owned(), value.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(text: &str) -> Labels {
        text.split(',').filter_map(|pair| pair.split_once('=')).map(|(key, value)| (key.into(), value.into())).collect()
    }

    #[test]
    fn labels_follow_the_file_and_no_others_are_touched() {
        for (present, record, file, settled, expected) in [
            ("x=1", "", "", true, None),
            ("x=1,a=1", "a=1", "a=1", true, None),
            ("x=1", "", "a=1,b=", true, Some((json!({"a": "1", "b": ""}), json!({LABELS_ANNOTATION: "a=1,b="})))),
            ("a=edited", "a=1", "a=1", true, Some((json!({"a": "1"}), json!({})))),
            ("x=1,a=1", "a=1", "", true, Some((json!({"a": null}), json!({LABELS_ANNOTATION: null})))),
            ("a=1", "a=1", "", false, None),
            ("a=1", "a=1", "b=2", false, Some((json!({"b": "2"}), json!({LABELS_ANNOTATION: "a=1,b=2"})))),
        ] {
            let annotations = (!record.is_empty()).then(|| (LABELS_ANNOTATION.to_owned(), record.to_owned()));
            let annotations = annotations.into_iter().collect();
            let node = LabelledMetadata { labels: labels(present), annotations, ..Default::default() };
            let wanted = Wanted { marks: &[], cri_socket: None, labels: labels(file), may_remove_labels: settled };
            let changes = for_node(&node, &wanted).map(|patch| patch["metadata"].clone());
            let changes = changes.map(|changes| (changes["labels"].clone(), changes["annotations"].clone()));
            assert_eq!(changes, expected, "{present} | {record} | {file}");
        }
    }

    #[test]
    fn a_mark_does_not_wait_for_a_node_to_stop_changing() {
        let holder = Holder::of(&"aws:i-1".parse().unwrap());
        let (label, annotation) = (format!("{MARK_LABEL}{}", holder.key), format!("{MARK_ANNOTATION}{}", holder.key));
        let wanted = Wanted { marks: &[holder], cri_socket: Some("s"), labels: Labels::new(), may_remove_labels: true };
        assert_eq!(
            for_node(&LabelledMetadata::default(), &wanted).unwrap(),
            json!({"metadata": {"labels": {label: ""}, "annotations": {annotation: "aws:i-1", CRI_SOCKET_ANNOTATION: "s"}}})
        );
    }
}
