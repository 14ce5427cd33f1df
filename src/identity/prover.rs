//! The node's half of a source: making the proof of which machine this is.

use std::path::PathBuf;

use anyhow::Result;
use zeroize::Zeroizing;

use crate::base::retry::AttemptError;
use crate::base::time::Deadline;
use crate::net::BaseUrl;
use crate::protocol::{Identity, NodeName};

/// The node's half of a source.
pub trait Prover {
    /// Makes on the disk what a proof needs, if that is not there yet. Most sources need nothing.
    fn prepare(&mut self) -> Result<(), AttemptError> {
        Ok(())
    }

    /// The same with no change to the disk. It says what a real run would make, if anything.
    fn prepare_for_dry_run(&mut self) -> Result<Option<String>, AttemptError> {
        Ok(None)
    }

    /// The body of `POST /challenge`, or `None` for a source that needs no challenge.
    fn challenge_request(&mut self, deadline: Deadline) -> Result<Option<Vec<u8>>, AttemptError>;

    /// The identity document, made from the server's answer to the challenge, if there was one.
    fn prove(&mut self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>, AttemptError>;

    /// Which machine this is, without asking the server. Every boot calls it, so it is cheap, keeps to its deadline,
    /// and needs nothing of the machine but its id.
    fn identify(&mut self, deadline: Deadline) -> Result<Identity, AttemptError>;

    /// The node name that this machine expects. With [`Naming::Server`], the server may decide otherwise.
    fn expected_name(&mut self, deadline: Deadline) -> Result<NodeName, AttemptError>;
}

/// What the client's command line tells a source.
#[derive(Clone)]
pub struct NodeSettings {
    /// `--node-name`, or else the hostname.
    pub node_name: NodeName,
    pub certificate: Option<PathBuf>,
    pub metadata_url: Option<BaseUrl>,
    pub tpm: PathBuf,
    /// Where the `key` source keeps its key.
    pub state_dir: PathBuf,
}
