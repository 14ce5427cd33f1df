//! The node's half.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use zeroize::Zeroizing;

use super::document::{Proof, Signed, identity};
use super::metadata::Metadata;
use crate::base::json::Fields;
use crate::base::time::Deadline;
use crate::identity::cloud::{CloudNode, Nonce};
use crate::net::Reply;
use crate::protocol::{Identity, NodeName};

/// After this the round fails, and the next one starts with a new challenge.
const PROOF_TIMEOUT: Duration = Duration::from_secs(20);

impl CloudNode for Metadata {
    fn proof(&self, Nonce { nonce, .. }: Nonce, deadline: Deadline) -> Result<Zeroizing<Vec<u8>>> {
        let deadline = deadline.within(PROOF_TIMEOUT);
        let resource_id = self.compute(deadline)?.required("resourceId").context(INCOMPLETE)?.to_owned();
        // The service may answer from a cache. A document that we cannot read is for the server to judge.
        let is_outdated = |reply: &Reply| nonce_in(reply).is_some_and(|signed| signed != nonce);
        let reply = self.attested(&nonce, deadline, &is_outdated)?;
        ensure!(!is_outdated(&reply), "Azure's metadata service keeps returning a document with an older nonce");
        Ok(serde_json::to_vec(&Proof { document: signature_in(&reply)?, resource_id })?.into())
    }

    fn identity(&self, deadline: Deadline) -> Result<Identity> {
        Ok(identity(self.compute(deadline)?.required("vmId").context(INCOMPLETE)?))
    }

    fn default_name(&self, deadline: Deadline) -> Result<NodeName> {
        let compute = self.compute(deadline)?;
        let name = compute.required("osProfile.computerName").ok().filter(|name| !name.is_empty());
        name.context("this VM has no computer name, as when it was made from a snapshot; give --node-name")?.parse()
    }
}

const INCOMPLETE: &str = "incomplete reply from Azure's metadata service";

fn signature_in(reply: &Reply) -> Result<String> {
    reply.value()?.required("signature").context(INCOMPLETE).map(str::to_owned)
}

fn nonce_in(reply: &Reply) -> Option<String> {
    Signed::open(&signature_in(reply).ok()?).ok()?.unverified_nonce()
}
