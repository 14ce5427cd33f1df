//! The client beside `kubeadm join`.

pub fn run() {}
