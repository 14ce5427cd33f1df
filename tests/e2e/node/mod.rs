//! The client, and the kubelet that it prepares.

mod bad_input;
mod check_in;
mod client;
mod clones;
mod dry_run;
mod faults_node;
mod following;
mod healing;
mod kubelet;
mod own_key;
pub mod rig;
mod staying;
mod stepping_aside;
mod waiting;
