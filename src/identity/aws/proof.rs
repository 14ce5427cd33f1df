//! The body that a node sends: both kinds of proof, so that it need not know the server's mode.

use serde::{Deserialize, Serialize};

use super::sts::SignedRequest;
use crate::base::text::{from_base64, from_json, to_base64};
use crate::pki::cms::SignedData;
use crate::protocol::{Reason, Refusal};

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct AwsProof {
    /// The metadata service's base64 text, in base64 again, as the original Go client sends it.
    document: String,
    /// `None` from the original Go client.
    sts: Option<SignedRequest>,
}

impl AwsProof {
    pub fn new(signed_document: &str, sts: SignedRequest) -> Self {
        Self { document: to_base64(signed_document), sts: Some(sts) }
    }

    pub fn parse(body: &[u8]) -> Result<Self, Refusal> {
        from_json(body).map_err(|error| Reason::BadProof.because(error.context("not the proof of an AWS node")))
    }

    pub fn signed_document(&self) -> Result<SignedData, Refusal> {
        let ber = from_base64(&self.document).and_then(|text| from_base64(&String::from_utf8_lossy(&text)));
        let signed = ber.and_then(|ber| SignedData::parse(&ber));
        let signed = signed.map_err(|error| Reason::BadProof.because(error.context("malformed identity document")))?;
        if signed.is_signed_with_dsa() {
            return Err(Reason::BadProof.because(
                "the identity document is signed with DSA and SHA-1, as the original Go client sends it, \
                 and that is not accepted; upgrade the node's client",
            ));
        }
        Ok(signed)
    }

    pub fn signed_request(&self) -> Result<&SignedRequest, Refusal> {
        self.sts.as_ref().ok_or_else(|| {
            let no_request =
                || Reason::BadProof.because("the proof has no signed STS request; upgrade the node's client");
            self.signed_document().err().unwrap_or_else(no_request)
        })
    }
}
