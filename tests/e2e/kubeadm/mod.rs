//! Nodes of a cluster that kubeadm made, beside nodes that `kubeadm join` made.

mod cluster_changes;
mod files;
mod hosts;
mod lifecycle;
mod links;
mod rig;
