//! The server's half of a source: checking a node's proof, and what goes into and comes out of that check.

use std::net::IpAddr;
use std::time::SystemTime;

use anyhow::Result;
use zeroize::Zeroizing;

use super::machine::Machine;
use crate::base::retry::AttemptError;
use crate::base::time::Deadline;
use crate::inventory::Machines;
use crate::pki::HostName;
use crate::protocol::{Identity, NodeName, Refusal};

/// The server's half of a source.
pub trait Authorizer: Send + Sync {
    /// Answers `POST /challenge`. It runs on the thread that serves all sockets, so it must do no I/O.
    fn challenge(&self, request: &[u8]) -> Result<Challenge, Refusal>;

    /// Checks the proof, and says which machine made it.
    fn authorize(&self, join: &JoinRequest) -> Result<Machine, Refusal>;

    /// How many joins the server may decide at the same time. Each takes a thread and a connection, about 125 KiB
    /// together, and this many fit the server's memory budget.
    fn joins_at_once(&self) -> usize {
        32
    }

    /// Tries the server's own credentials and permissions, so that a mistake shows before the first join.
    /// `Stop` is a definite refusal that names what is missing, and `TryAgain` is an outage. A source that
    /// calls no service has nothing to try.
    fn check_access(&self, _deadline: Deadline) -> Result<(), AttemptError> {
        Ok(())
    }

    /// What the cloud says now of the cluster's running machine that has this node name, masters included.
    /// `None` if there is no such machine, or if the source is no cloud.
    fn look_up(&self, _node: &Whereabouts, _deadline: Deadline) -> Result<Option<CloudRecord>, AttemptError> {
        Ok(None)
    }
}

/// Where to look for a Node's machine. Only the name is certain: the rest is what its kubelet says.
pub struct Whereabouts<'a> {
    pub name: &'a NodeName,
    /// Empty if the Node has none yet.
    pub provider_id: &'a str,
    pub addresses: &'a [IpAddr],
}

/// What a cloud vouches for in a kubelet's serving certificate.
#[derive(Clone, Debug)]
pub struct CloudRecord {
    pub identity: Identity,
    /// The machine's addresses and DNS names, both private and public.
    pub names: Vec<HostName>,
}

pub struct Challenge {
    /// JSON for the node.
    pub reply: Vec<u8>,
    /// What the server needs to check the answer. It stays with the connection, and serves for one proof.
    pub kept: Zeroizing<Vec<u8>>,
}

/// A node's request, as the server received it.
pub struct JoinRequest<'a> {
    pub asked_name: &'a NodeName,
    pub document: &'a [u8],
    /// What was kept of this connection's challenge.
    pub challenge: Option<&'a [u8]>,
    pub peer: IpAddr,
    pub certificate: Option<&'a ClientCertificate>,
    pub machines: &'a Machines,
    pub now: SystemTime,
    pub deadline: Deadline,
}

/// The certificate that the peer used in the TLS handshake. A CA that we trust has issued it.
pub struct ClientCertificate {
    pub common_name: Option<String>,
    /// The SHA-256 of the public key in PKIX form, in hex.
    pub key_hash: String,
    /// Whether it has the key, the common name or a host name of our serving certificate.
    pub resembles_our_certificate: bool,
}
