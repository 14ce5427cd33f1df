//! The node's half.

use anyhow::{Context, Result};
use zeroize::Zeroizing;

use super::metadata::Metadata;
use super::token::{IdentityToken, audience};
use crate::base::time::Deadline;
use crate::identity::cloud::{CloudNode, Nonce};
use crate::identity::machine::Enrolment;
use crate::identity::settings::NodeSettings;

/// No server accepts a token for this audience.
const NOBODY: &str = "node-authorizer/identity";

pub struct GcpProver(Metadata);

impl GcpProver {
    pub fn new(settings: &NodeSettings) -> Result<Self> {
        Metadata::new(settings.metadata_url.as_ref()).map(Self)
    }
}

impl CloudNode for GcpProver {
    /// This is read from a token, which also shows that the instance can get one.
    fn enrolment(&self, deadline: Deadline) -> Result<Enrolment> {
        let reply = self.0.identity_token(NOBODY, deadline)?;
        let instance = parse(&reply.body)?.unverified_instance().context("the metadata server's identity token")?;
        Ok(Enrolment { identity: instance.identity(), name: instance.place.name().parse()? })
    }

    fn proof(&self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>> {
        let Nonce { nonce, cluster, .. } = Nonce::parse(challenge)?;
        let reply = self.0.identity_token(&audience(&cluster, &nonce), deadline)?;
        // A malformed token is caught here and retried. The server would refuse it for good.
        parse(&reply.body)?;
        Ok(reply.body)
    }
}

fn parse(body: &[u8]) -> Result<IdentityToken<'_>> {
    IdentityToken::parse(body).context("the metadata server's answer is no identity token")
}
