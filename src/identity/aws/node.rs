//! The node's half. It talks to the metadata service and to nothing else of AWS's.

use std::time::SystemTime;

use anyhow::{Context, Result};
use zeroize::Zeroizing;

use super::credentials::Credentials;
use super::imds::Imds;
use super::proof::Proof;
use super::sts::SignedRequest;
use crate::base::exit::{Failure, OrExit};
use crate::base::time::Deadline;
use crate::identity::{Enrolment, NodeSettings, Verifier};

/// Every instance has these, with or without a profile.
const IDENTITY_CREDENTIALS: &str = "meta-data/identity-credentials/ec2/security-credentials/ec2-instance";

pub struct Node(Imds);

impl Node {
    pub fn new(settings: &NodeSettings) -> Result<Self> {
        Imds::new(settings.metadata_url.as_ref()).map(Self)
    }

    fn proof(&self, challenge: &[u8], deadline: Deadline) -> Result<Vec<u8>> {
        let region = self.0.document(deadline)?.region;
        let signed_document = self.0.text("dynamic/instance-identity/rsa2048", deadline)?;
        let credentials: Credentials =
            self.0.get(IDENTITY_CREDENTIALS, deadline)?.json().context("the instance identity credentials")?;
        let request = SignedRequest::answering(challenge, &region, &credentials, SystemTime::now())?;
        serde_json::to_vec(&Proof::new(&signed_document, request)).context("cannot encode the proof")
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

impl Verifier for Node {
    fn challenge_request(&mut self, _: Deadline) -> Result<Option<Vec<u8>>, Failure> {
        Ok(Some(Vec::new()))
    }

    fn prove(&mut self, challenge: &[u8], deadline: Deadline) -> Result<Zeroizing<Vec<u8>>, Failure> {
        self.proof(challenge, deadline).map(Zeroizing::new).or_give_up()
    }

    fn describe(&mut self, deadline: Deadline) -> Result<Enrolment, Failure> {
        self.enrolment(deadline).or_give_up()
    }
}
