//! What a hostile kubelet writes to its own Node.

use super::steps::Mischief;
use crate::support::*;

/// Returns the API server's status.
pub fn write(machine: &SimulatedNode, mischief: Mischief) -> Option<u16> {
    let (api, node) = (machine.as_kubelet()?, machine.node_path());
    let each = |keys: Vec<String>, value: Value| Value::from_iter(keys.into_iter().map(|key| (key, value.clone())));
    let metadata = match mischief {
        Mischief::HugeAnnotation => {
            let present = api.get(&node)?["metadata"]["annotations"].take();
            let sizes = present.as_object().into_iter().flatten().filter(|(key, _)| *key != "a");
            let used: usize = sizes.map(|(key, value)| key.len() + value.as_str().unwrap().len()).sum();
            json!({"annotations": {"a": "x".repeat(((256 << 10) - 1usize).saturating_sub(used))}})
        }
        Mischief::ManyAnnotations => {
            json!({"annotations": each((0..45_000).map(|number| format!("{number:x}")).collect(), json!(""))})
        }
        Mischief::HugeStatus => {
            let status = json!({"status": {"nodeInfo": {"osImage": "<".repeat(450_000)}}});
            return Some(api.answer("PATCH", &format!("{node}/status"), status)?.0);
        }
        Mischief::Finalizer => json!({"finalizers": ["thief.example/stay"]}),
        Mischief::Unmark => {
            let present = api.get(&node)?["metadata"].take();
            let keys = |field: &str| present[field].as_object().into_iter().flatten().map(|it| it.0.clone()).collect();
            api.call("PATCH", &node, json!({"metadata": {"labels": each(keys("labels"), Value::Null)}}));
            json!({"annotations": each(keys("annotations"), Value::Null)})
        }
    };
    Some(api.answer("PATCH", &node, json!({"metadata": metadata}))?.0)
}
