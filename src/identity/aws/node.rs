//! The node's half. It talks to the metadata service and to nothing else of AWS's.

use std::time::SystemTime;

use anyhow::{Context, Result};
use zeroize::Zeroizing;

use super::credentials::Credentials;
use super::imds::Imds;
use super::proof::Proof;
use super::sts::SignedRequest;
use crate::base::time::Deadline;
use crate::identity::cloud::CloudNode;
use crate::identity::machine::Enrolment;
use crate::identity::settings::NodeSettings;

/// Every instance has these credentials, with or without an instance profile.
const IDENTITY_CREDENTIALS: &str = "meta-data/identity-credentials/ec2/security-credentials/ec2-instance";

pub struct AwsProver(Imds);

impl AwsProver {
    pub fn new(settings: &NodeSettings) -> Result<Self> {
        Imds::new(settings.metadata_url.as_ref()).map(Self)
    }
}

impl CloudNode for AwsProver {
    fn proof(&self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>> {
        let region = self.0.document(deadline)?.region;
        let signed_document = self.0.text("dynamic/instance-identity/rsa2048", deadline)?;
        let credentials: Credentials =
            self.0.get(IDENTITY_CREDENTIALS, deadline)?.json().context("the instance identity credentials")?;
        let request = SignedRequest::answering(challenge, &region, &credentials, SystemTime::now())?;
        serde_json::to_vec(&Proof::new(&signed_document, request))
            .map(Zeroizing::new)
            .context("cannot encode the proof")
    }

    fn enrolment(&self, deadline: Deadline) -> Result<Enrolment> {
        let document = self.0.document(deadline)?;
        // A DHCP option set changes the domain here, but not in the private DNS name that EC2 reports.
        let hostname = self.0.text("meta-data/local-hostname", deadline)?;
        let host = hostname.split(['.', ' ']).next().unwrap_or_default();
        let name = format!("{host}.{}", document.region.private_domain()).parse()?;
        Ok(Enrolment { identity: document.instance.identity(), name })
    }
}
