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
    /// Creates the files that a proof needs, if they are missing. Only the `key` source has such files.
    fn prepare(&mut self) -> Result<(), AttemptError> {
        Ok(())
    }

    /// Like [`Self::prepare`], but leaves the disk unchanged. Returns a sentence about what a real run would create, or
    /// `None` if it would create nothing.
    fn prepare_for_dry_run(&mut self) -> Result<Option<String>, AttemptError> {
        Ok(None)
    }

    /// The body of `POST /challenge`, or `None` for a source that needs no challenge.
    fn challenge_request(&mut self, deadline: Deadline) -> Result<Option<Vec<u8>>, AttemptError>;

    /// Makes the proof, which is the body of `POST /authorize`. `challenge` is the server's reply to `POST /challenge`.
    fn prove(&mut self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>, AttemptError>;

    /// Finds this machine's identity without asking the server. The client calls this at every boot, so it must be
    /// cheap, keep to the deadline, and work on a machine that could not make a proof.
    fn identify(&mut self, deadline: Deadline) -> Result<Identity, AttemptError>;

    /// The node name that this machine expects. With [`super::Naming::Server`], the server may decide otherwise.
    fn expected_name(&mut self, deadline: Deadline) -> Result<NodeName, AttemptError>;
}

/// What the client's command line tells a source.
#[derive(Clone)]
pub struct NodeSettings {
    /// `--node-name`, or else the hostname.
    pub node_name: NodeName,
    /// `--tls-cert`, which names the machine under the `x509` source.
    pub certificate: Option<PathBuf>,
    /// Replaces the address of the cloud's metadata service.
    pub metadata_url: Option<BaseUrl>,
    /// The TPM's device, or an emulator's socket.
    pub tpm: PathBuf,
    /// Where the `key` source keeps its key.
    pub state_dir: PathBuf,
}
