//! What a source must provide: a half for the node, a half for the server, and its settings.

use std::net::IpAddr;
use std::time::SystemTime;

use anyhow::Result;
use zeroize::Zeroizing;

use super::machine::Machine;
use super::settings::{NodeSettings, ServerSettings};
use crate::base::retry::AttemptError;
use crate::base::time::Deadline;
use crate::inventory::Machines;
use crate::pki::HostName;
use crate::protocol::{Identity, NodeName, Refusal};

/// One way for a machine to prove who it is.
pub struct Source {
    /// The value of `--authorizer`, and the part of an identity before the colon.
    pub name: &'static str,
    pub naming: Naming,
    /// Whether its machines are known by the SHA-256 of a key, so that a shortened one is a mistake.
    pub id_is_key_hash: bool,
    /// Whether a cloud vouches for its machines' addresses, through [`Authorizer::look_up`].
    pub is_cloud: bool,
    pub when_copied: WhenCopied,
    /// Checks the server's settings without touching a file or the network, and says what kind of proof they ask for.
    pub check: fn(&ServerSettings) -> Result<ProofKind>,
    /// Makes the node's half. It touches no network or device yet.
    pub prover: fn(&NodeSettings) -> Result<Box<dyn Prover>>,
    /// Makes the server's half. It may ask the metadata service for the settings that were left out.
    pub authorizer: fn(&ServerSettings) -> Result<Box<dyn Authorizer>, AttemptError>,
}

/// Where a source's node name comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    /// The node gets whatever name it asks for.
    Asked,
    /// The common name of the machine's own client certificate.
    ClientCertificate,
    /// The server finds the name, in the cloud or in the machines file.
    Server,
}

/// What becomes of a machine's identity when its disk, or the whole VM, is copied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenCopied {
    /// The copy gets another identity, from its cloud or from the operator.
    OtherIdentity,
    /// Some hypervisors copy the virtual TPM too.
    MayShareTpm,
    /// The key is on the disk, so the copy has to make a new one.
    KeyOnDisk,
}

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

/// Decides which of the server's other checks may be turned off.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProofKind {
    /// The proof answers one challenge and is useless afterwards, so it is safe without a client certificate.
    Fresh,
    /// The proof never changes. Only the check of the peer's address stops somebody who has copied it.
    Replayable,
    /// The client certificate is the whole proof.
    Certificate,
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
