//! The addresses of the control-plane Nodes, kept current by watches.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use anyhow::Result;

use crate::base::sync::{Current, lock, repeat};
use crate::kube::Api;
use crate::kube::objects::{CONTROL_PLANE_LABELS, NODES, Node};
use crate::kube::watch::{Event, Watch};
use crate::pki::HostName;

/// So that one Node cannot crowd the others out of the certificate.
const MAX_ADDRESSES_PER_NODE: usize = 8;

type AddressesByNode = BTreeMap<String, Vec<HostName>>;

/// One set for each label, because a selector cannot say "or".
#[derive(Default)]
pub struct Masters(Mutex<[AddressesByNode; CONTROL_PLANE_LABELS.len()]>);

impl Masters {
    pub fn addresses(&self) -> BTreeSet<HostName> {
        lock(&self.0).iter().flat_map(BTreeMap::values).flatten().cloned().collect()
    }

    pub fn follow(self: &Arc<Self>, api: &Current<Api>) -> Result<()> {
        for (index, label) in CONTROL_PLANE_LABELS.iter().enumerate() {
            let (masters, api) = (self.clone(), api.clone());
            let mut watch = Watch::new(format!("{NODES}?labelSelector={label}"), crate::kube::Part::Whole);
            // A list takes effect only when it is complete.
            let (mut known, mut listing) = (AddressesByNode::new(), false);
            repeat("master-watch", move || {
                watch.follow(&api.get(), &mut |event: Event<Node>| {
                    match event {
                        Event::Listing => (known, listing) = (AddressesByNode::new(), true),
                        Event::Listed => listing = false,
                        Event::Failed => {}
                        Event::Present(node) => drop(known.insert(node.metadata.name.clone(), addresses(&node))),
                        Event::Gone(node) => drop(known.remove(&node.metadata.name)),
                    }
                    if !listing {
                        lock(&masters.0)[index].clone_from(&known);
                    }
                });
            })?;
        }
        Ok(())
    }
}

fn addresses(node: &Node) -> Vec<HostName> {
    let valid = node.status.addresses.iter().filter_map(|entry| entry.address.parse().ok());
    valid.take(MAX_ADDRESSES_PER_NODE).collect()
}
