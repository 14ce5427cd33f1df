//! The client, and the kubelet that it prepares.

mod bad_input;
mod client;
mod dry_run;
mod faults_node;
mod kubelet;
