//! The node's half.

use anyhow::{Context, Result};
use zeroize::Zeroizing;

use super::metadata::Metadata;
use super::token::{IdentityToken, audience};
use crate::base::time::Deadline;
use crate::identity::cloud::CloudNode;
use crate::identity::cloud::Nonce;
use crate::identity::{Enrolment, NodeSettings};

/// No server accepts a token for this audience.
const NOBODY: &str = "node-authorizer/identity";

pub struct OwnInstance(Metadata);

impl OwnInstance {
    pub fn new(settings: &NodeSettings) -> Result<Self> {
        Metadata::new(settings.metadata_url.as_ref()).map(Self)
    }
}

impl CloudNode for OwnInstance {
    /// Read from a token, which also shows that the instance can get one.
    fn enrolment(&self, deadline: Deadline) -> Result<Enrolment> {
        let reply = self.0.identity_token(NOBODY, deadline)?;
        let instance = parse(&reply.body)?.unverified_instance().context("the metadata server's identity token")?;
        Ok(Enrolment { identity: instance.identity(), name: instance.name.parse()? })
    }

    fn proof(&self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>> {
        let Nonce { nonce, cluster } = Nonce::parse(challenge)?;
        let reply = self.0.identity_token(&audience(&cluster, &nonce), deadline)?;
        // The server would refuse for good what may be a passing fault here.
        parse(&reply.body)?;
        Ok(reply.body)
    }
}

fn parse(body: &[u8]) -> Result<IdentityToken<'_>> {
    IdentityToken::parse(body).context("the metadata server's answer is no identity token")
}
