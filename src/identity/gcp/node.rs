//! The node's half.

use anyhow::{Context, Result};
use zeroize::Zeroizing;

use super::metadata::Metadata;
use super::token::{IdentityToken, audience};
use crate::base::time::Deadline;
use crate::identity::cloud::{CloudNode, Nonce};
use crate::identity::machine::Enrolment;

/// No server accepts a token for this audience.
const NOBODY: &str = "node-authorizer/identity";

impl CloudNode for Metadata {
    /// This is read from a token, which also shows that the instance can get one.
    fn enrolment(&self, deadline: Deadline) -> Result<Enrolment> {
        let reply = self.identity_token(NOBODY, deadline)?;
        let claims = parse(&reply.body)?.unverified_claims().context("the metadata server's identity token")?;
        Ok(Enrolment { identity: claims.identity(), name: claims.place.name().parse()? })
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
