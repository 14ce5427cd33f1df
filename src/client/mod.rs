//! The client: leaves kubelet what it needs to run as this machine, and exits.
//!
//! Before each start of kubelet, `run` repeats rounds of four steps. While kubelet runs, `check_in` takes them once
//! from time to time. The `dry_run` takes them too, but prints in place of writing.
//!
//! 1. `look` reads kubelet's files (`kubelet/`) and our `record` of the last join, and asks which machine this is.
//! 2. `plan` decides from that whether kubelet needs a token, and what must be moved out of its way.
//! 3. `ask` gets the token from our `servers`, or checks with the `api_server` that kubelet's certificate is good.
//! 4. `write` makes the changes: for a join, the bootstrap kubeconfig, with which kubelet asks for its certificate.
//!
//! A node without `--kubeapi-url` "follows the server": on every run it asks the server where the cluster is, and
//! `following` decides what to make of the answer.

mod api_server;
mod ask;
mod assignment;
mod change;
pub mod check_in;
mod cluster;
mod config;
mod copied_disk;
pub mod dry_run;
mod following;
pub mod kubeadm;
mod kubelet;
mod look;
mod notes;
mod pace;
mod patience;
mod plan;
mod pointing;
mod record;
mod report;
mod restart;
mod run;
mod servers;
mod tls_files;
mod verdict;
mod write;

pub use assignment::check_fits_environment_file;
pub use config::Config;
pub use kubelet::{KubeletPaths, USUAL_KUBECONFIGS};
pub use run::run;
pub use tls_files::TlsPaths;
