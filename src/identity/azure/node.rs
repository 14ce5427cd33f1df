//! The node's half.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use zeroize::Zeroizing;

use super::document::Signed;
use super::metadata::Metadata;
use super::{Proof, SOURCE, required};
use crate::base::time::Deadline;
use crate::identity::cloud::CloudNode;
use crate::identity::cloud::Nonce;
use crate::identity::{Enrolment, NodeSettings};
use crate::net::Reply;

/// After this the round fails, and the next one starts with a new challenge.
const PATIENCE: Duration = Duration::from_secs(20);

pub struct AzureVerifier(Metadata);

impl AzureVerifier {
    pub fn new(settings: &NodeSettings) -> Result<Self> {
        Metadata::new(settings.metadata_url.as_ref()).map(Self)
    }
}

impl CloudNode for AzureVerifier {
    fn proof(&self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>> {
        let deadline = deadline.within(PATIENCE);
        let Nonce { nonce, .. } = Nonce::parse(challenge)?;
        let resource_id = required(&self.0.compute(deadline)?, "resourceId").context(INCOMPLETE)?.to_owned();
        // The service may answer from a cache. A document that we cannot read is for the server to judge.
        let is_outdated = |reply: &Reply| nonce_in(reply).is_some_and(|signed| signed != nonce);
        let reply = self.0.attested(&nonce, deadline, &is_outdated)?;
        ensure!(!is_outdated(&reply), "Azure's metadata service keeps returning a document with an older nonce");
        Ok(serde_json::to_vec(&Proof { document: signature_in(&reply)?, resource_id })?.into())
    }

    fn enrolment(&self, deadline: Deadline) -> Result<Enrolment> {
        let compute = self.0.compute(deadline)?;
        Ok(Enrolment {
            identity: SOURCE.identity(required(&compute, "vmId").context(INCOMPLETE)?),
            name: required(&compute, "osProfile.computerName").context(INCOMPLETE)?.parse()?,
        })
    }
}

const INCOMPLETE: &str = "incomplete reply from Azure's metadata service";

fn signature_in(reply: &Reply) -> Result<String> {
    required(&reply.json()?, "signature").context(INCOMPLETE).map(str::to_owned)
}

fn nonce_in(reply: &Reply) -> Option<String> {
    Signed::open(&signature_in(reply).ok()?).ok()?.unverified_nonce()
}
