//! The node's half.

use anyhow::{Context, Result};
use zeroize::Zeroizing;

use super::metadata::GcpMetadata;
use super::token::{IdentityToken, SOURCE_NAME, audience};
use crate::base::time::Deadline;
use crate::identity::cloud::{CloudNode, Nonce};
use crate::protocol::{Identity, NodeName};

/// No server accepts a token for this audience.
const NOBODY: &str = "node-authorizer/identity";

impl CloudNode for GcpMetadata {
    /// An instance with no service account has an id too, although it cannot get a token.
    fn identity(&self, deadline: Deadline) -> Result<Identity> {
        Ok(Identity::new(SOURCE_NAME, &self.instance_id(deadline)?))
    }

    /// This is read from a token, which also shows that the instance can get one.
    fn default_name(&self, deadline: Deadline) -> Result<NodeName> {
        let reply = self.identity_token(NOBODY, deadline)?;
        let claims = parse(&reply.body)?.unverified_claims().context("the metadata server's identity token")?;
        claims.place.name().parse()
    }

    fn proof(&self, challenge: Nonce, deadline: Deadline) -> Result<Zeroizing<Vec<u8>>> {
        let reply = self.identity_token(&audience(&challenge.cluster, &challenge.nonce), deadline)?;
        // A malformed token is caught here and retried. The server would refuse it for good.
        parse(&reply.body)?;
        Ok(reply.body)
    }
}

fn parse(body: &[u8]) -> Result<IdentityToken<'_>> {
    IdentityToken::parse(body).context("the metadata server's answer is no identity token")
}
