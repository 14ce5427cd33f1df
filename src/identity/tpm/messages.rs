//! The three bodies that the node and the server exchange: JSON objects of base64 fields. No I/O.

use anyhow::{Context, Result, ensure};
use ring::hmac::{self, HMAC_SHA256};
use serde_json::Value;

use super::credential::Credential;
use crate::base::text::{from_base64, from_json, to_base64};

/// Above any public area, and low enough that a command with two fields fits the TPM's buffer.
const MAX_FIELD_BYTES: usize = 1024;
const PROOF_LABEL: &[u8] = b"node-authorizer tpm proof";

/// The body of `POST /challenge`.
pub struct PublicAreas {
    pub endorsement_key: Vec<u8>,
    pub object: Vec<u8>,
}

/// The body of `POST /authorize`: an HMAC under the credential's secret.
pub struct Proof(Vec<u8>);

impl PublicAreas {
    pub fn to_json(&self) -> Vec<u8> {
        object(&[("EndorsementKey", &self.endorsement_key), ("Object", &self.object)])
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        let body = from_json(json)?;
        Ok(Self { endorsement_key: field(&body, "EndorsementKey")?, object: field(&body, "Object")? })
    }
}

impl Credential {
    pub fn to_json(&self) -> Vec<u8> {
        object(&[("Credential", &self.blob), ("Seed", &self.seed)])
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        let body = from_json(json)?;
        Ok(Self { blob: field(&body, "Credential")?, seed: field(&body, "Seed")? })
    }
}

impl Proof {
    pub fn of(secret: &[u8]) -> Self {
        Self(hmac::sign(&hmac::Key::new(HMAC_SHA256, secret), PROOF_LABEL).as_ref().to_vec())
    }

    /// Takes the same time wherever the proof is wrong.
    pub fn is_of(&self, secret: &[u8]) -> bool {
        hmac::verify(&hmac::Key::new(HMAC_SHA256, secret), PROOF_LABEL, &self.0).is_ok()
    }

    pub fn to_json(&self) -> Vec<u8> {
        object(&[("Proof", &self.0)])
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        field(&from_json(json)?, "Proof").map(Self)
    }
}

fn object(fields: &[(&str, &[u8])]) -> Vec<u8> {
    fields.iter().map(|(name, bytes)| (*name, to_base64(bytes))).collect::<Value>().to_string().into_bytes()
}

fn field(body: &Value, name: &str) -> Result<Vec<u8>> {
    let text = body[name].as_str().with_context(|| format!("it has no {name}"))?;
    let bytes = from_base64(text).with_context(|| name.to_owned())?;
    ensure!(bytes.len() <= MAX_FIELD_BYTES, "{name} is over {MAX_FIELD_BYTES} bytes");
    Ok(bytes)
}
