//! What makes a cloud's proof fresh: the server's challenge, the node's answer to it, and the proof's own times.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::base::random;
use crate::base::retry::{AttemptError, OrRetry};
use crate::base::text::from_json;
use crate::base::time::{Deadline, rfc3339};
use crate::identity::source::{Challenge, JoinRequest, Prover};
use crate::protocol::{Identity, NodeName, Reason, Refusal};

/// The server's answer to `POST /challenge`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Nonce {
    /// 32 hex digits.
    pub nonce: String,
    pub cluster: String,
    /// Only on AWS. A signature covers the host, so the node must know which one the server will call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sts_url: Option<String>,
}

impl Nonce {
    pub fn issue(cluster: &str, sts_url: Option<String>) -> Result<Challenge, Refusal> {
        let issued = Self { nonce: hex::encode(random::bytes::<16>()?), cluster: cluster.to_owned(), sts_url };
        let reply = serde_json::to_vec(&issued).context("cannot encode the challenge")?;
        Ok(Challenge { reply, kept: issued.nonce.into_bytes().into() })
    }

    /// The nonce that this connection was given.
    pub fn issued_for<'a>(join: &JoinRequest<'a>) -> Result<&'a str, Refusal> {
        let nonce = join.challenge.and_then(|kept| str::from_utf8(kept).ok());
        nonce.ok_or_else(|| Reason::StaleProof.because("this connection has no unused challenge"))
    }

    /// Reads the server's challenge on the node. Both values are checked, because they go into URLs and headers.
    pub fn parse(challenge: &[u8]) -> Result<Self> {
        let parsed: Self = from_json(challenge).context("malformed challenge")?;
        let is_word = |text: &str| (1..=253).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(is_word(&parsed.nonce) && is_word(&parsed.cluster), "malformed challenge");
        Ok(parsed)
    }
}

/// The node asks the server for a nonce, and has the metadata service vouch for it. Every failure is worth
/// another attempt, because metadata services are slow to start and are updated while machines run.
pub trait CloudNode {
    fn proof(&self, challenge: Nonce, deadline: Deadline) -> Result<Zeroizing<Vec<u8>>>;
    fn identity(&self, deadline: Deadline) -> Result<Identity>;
    /// The name that a server gives this machine by default.
    fn default_name(&self, deadline: Deadline) -> Result<NodeName>;
}

impl<T: CloudNode> Prover for T {
    fn challenge_request(&mut self, _: Deadline) -> Result<Option<Vec<u8>>, AttemptError> {
        Ok(Some(Vec::new()))
    }

    fn prove(&mut self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>, AttemptError> {
        Nonce::parse(challenge).and_then(|nonce| self.proof(nonce, deadline)).or_try_again()
    }

    fn identify(&mut self, deadline: Deadline) -> Result<Identity, AttemptError> {
        self.identity(deadline).or_try_again()
    }

    fn expected_name(&mut self, deadline: Deadline) -> Result<NodeName, AttemptError> {
        self.default_name(deadline).or_try_again()
    }
}

/// Our own clock may be the wrong one, so this is no refusal for good.
pub fn check_valid(what: &str, [start, end]: [SystemTime; 2], skew: Duration, now: SystemTime) -> Result<(), Refusal> {
    if start <= now + skew && now <= end + skew {
        return Ok(());
    }
    let [start, end, now] = [start, end, now].map(rfc3339);
    Err(Reason::StaleProof.because(format!("{what} is valid from {start} to {end}, and our clock says {now}")))
}
