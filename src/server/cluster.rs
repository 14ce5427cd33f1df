//! What the server knows of the cluster, and asking it what `admission` needs. Joins and CSRs are decided with this.

use std::sync::Arc;

use anyhow::Result;

use super::admission;
use super::config::Features;
use super::inventory::Inventory;
use super::machines::MachinesSource;
use super::nodes::{Nodes, ShutOuts};
use super::ops::Readiness;
use crate::base::sync::Current;
use crate::base::time::Deadline;
use crate::kube::node::Node;
use crate::kube::objects::NODES;
use crate::kube::{Api, Part};
use crate::protocol::binding::Binding;
use crate::protocol::{IdentityKey, NodeName, Refusal};

pub struct ClusterView {
    pub api: Current<Api>,
    pub machines: Arc<MachinesSource>,
    /// The machines file as it was loaded last. [`Self::check_not_banned`] makes sure that it is current.
    pub inventory: Current<Inventory>,
    pub nodes: Arc<Nodes>,
    pub shut_outs: ShutOuts,
    pub readiness: Arc<Readiness>,
    pub features: Features,
}

impl ClusterView {
    pub fn node(&self, name: &NodeName, deadline: Deadline) -> Result<Option<Node>> {
        Ok(self.api.get().read(&format!("{NODES}/{name}"), Part::Whole, deadline)?.map(|(node, _)| node))
    }

    pub fn check_not_banned(
        &self,
        name: &NodeName,
        machine: Option<IdentityKey>,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        let inventory = self.machines.current(deadline)?;
        admission::check_not_banned(name, machine, &inventory, &*self.shut_outs.list(deadline)?)
    }

    /// Checks what may have changed since the token was issued. Every replica comes to the same verdict.
    pub fn check_still_admitted(
        &self,
        Binding { name, holder, .. }: &Binding,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        let node = self.node(name, deadline)?;
        self.check_not_banned(name, Some(holder.key), deadline)?;
        node.map_or(Ok(()), |node| admission::check_name_is_free(&node, self.features))
    }
}
