//! Nodes of a cluster that kubeadm made.
