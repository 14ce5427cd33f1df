//! How a machine proves who it is. Each source has both of its halves in one module.

mod alwaysallow;
pub mod aws;
pub mod azure;
mod by_certificate;
pub mod cloud;
pub mod gcp;
mod machine;
mod settings;
pub mod tpm;
mod x509;

use std::net::IpAddr;
use std::str::FromStr;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use zeroize::Zeroizing;

pub use machine::{Enrolment, Machine, Ownership, ProviderId, Role};
pub use settings::{AwsSettings, AzureSettings, GcpSettings, NodeSettings, ServerSettings};

use crate::base::retry::AttemptError;
use crate::base::text::excerpt;
use crate::base::time::Deadline;
use crate::inventory::Machines;
use crate::pki::HostName;
use crate::protocol::{Identity, NodeName, Refusal};

const SOURCES: [&Source; 6] =
    [&aws::SOURCE, &azure::SOURCE, &gcp::SOURCE, &tpm::SOURCE, &x509::SOURCE, &alwaysallow::SOURCE];

pub struct Source {
    pub name: &'static str,
    pub naming: Naming,
    /// Whether its machines are known by the SHA-256 of a key, so that a shortened one is a mistake.
    pub id_is_key_hash: bool,
    /// Checks the settings, and touches no network or device.
    pub verifier: fn(&NodeSettings) -> Result<Box<dyn Verifier>>,
    /// May ask the metadata service for the settings that were left out.
    pub authorizer: fn(&ServerSettings) -> Result<Box<dyn Authorizer>, AttemptError>,
}

/// Where a source's node name comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    Asked,
    ClientCertificate,
    Server,
}

/// The node's half of a source.
pub trait Verifier {
    /// The body of `POST /challenge`, or `None` for a source that needs no challenge.
    fn challenge_request(&mut self, deadline: Deadline) -> Result<Option<Vec<u8>>, AttemptError>;

    /// The identity document, made from the server's answer to the challenge, if there was one.
    fn prove(&mut self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>, AttemptError>;

    /// What this machine would prove.
    fn describe(&mut self, deadline: Deadline) -> Result<Enrolment, AttemptError>;
}

/// The server's half of a source.
pub trait Authorizer: Send + Sync {
    fn proof_kind(&self) -> ProofKind;

    /// Runs on the listener's thread, so it does no I/O.
    fn challenge(&self, request: &[u8], machines: &Machines) -> Result<Challenge, Refusal>;

    fn authorize(&self, registration: &Registration) -> Result<Machine, Refusal>;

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
    /// Bound to a challenge, so it is safe without a client certificate.
    Fresh,
    /// A stolen one would do, but for the check of the peer's address.
    Replayable,
    /// The client certificate is all there is.
    Certificate,
}

pub struct Challenge {
    /// JSON for the node.
    pub reply: Vec<u8>,
    /// Kept with the connection, and handed back once, with the proof.
    pub kept: Zeroizing<Vec<u8>>,
}

/// A node's request, as the server received it.
pub struct Registration<'a> {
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

/// The leaf that a peer proved to hold, from a CA that we trust.
pub struct ClientCertificate {
    pub common_name: Option<String>,
    /// The SHA-256 of the public key in PKIX form, in hex.
    pub key_hash: String,
    /// Whether it has the key, the common name or a host name of our serving certificate.
    pub is_servers: bool,
}

impl Source {
    fn identity(&self, id: &str) -> Identity {
        Identity::new(self.name, id)
    }
}

/// Whether one of the sources could give a machine this identity.
pub fn check_identity(identity: &Identity) -> Result<()> {
    let (shown, id) = (|| excerpt(identity.as_str()), identity.id());
    let source = identity.source().parse::<&Source>().ok();
    let source = source.with_context(|| format!("{:?} is not an identity such as tpm:HASH or aws:i-0abc", shown()))?;
    let is_hash = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    ensure!(is_hash || !source.id_is_key_hash, "{:?} must have 64 hex digits after the colon", shown());
    Ok(())
}

impl FromStr for &'static Source {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let found = SOURCES.into_iter().find(|source| source.name.eq_ignore_ascii_case(name.trim()));
        found.with_context(|| format!("{name:?} is not one of {}", SOURCES.map(|source| source.name).join(", ")))
    }
}
