//! Google's instance identity token, and the keys that sign it. No I/O.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, RsaPublicKeyComponents};
use serde::Deserialize;
use serde_json::Value;

use crate::base::json::Fields;
use crate::base::text::from_json;
use crate::base::time::from_unix_seconds;
use crate::identity::cloud::check_valid;
use crate::protocol::{Identity, Reason, Refusal};

pub(super) const SOURCE_NAME: &str = "gcp";
const ISSUERS: [&str; 2] = ["https://accounts.google.com", "accounts.google.com"];
const CLOCK_SKEW: Duration = Duration::from_secs(300);

pub fn audience(cluster: &str, nonce: &str) -> String {
    format!("node-authorizer/{cluster}/{nonce}")
}

/// A JSON Web Token whose signature has not been checked.
pub struct IdentityToken<'a> {
    pub key_id: String,
    signed: &'a str,
    payload: Vec<u8>,
    signature: Vec<u8>,
}

/// What Google signed.
pub struct Claims {
    pub instance_id: String,
    pub project: String,
    pub place: Place,
    pub service_account: Option<String>,
    audience: String,
    issued: u64,
    expires: u64,
}

/// Where an instance is in its project. Both parts are DNS labels, so they are safe in a URL.
pub struct Place {
    zone: String,
    name: String,
}

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: String,
}

pub struct KeySet(Vec<Key>);

pub struct Key {
    id: String,
    public: RsaPublicKeyComponents<Vec<u8>>,
}

impl<'a> IdentityToken<'a> {
    pub fn parse(document: &'a [u8]) -> Result<Self> {
        let text = str::from_utf8(document.trim_ascii()).unwrap_or_default();
        let parts = text.rsplit_once('.').and_then(|(signed, last)| Some((signed, signed.split_once('.')?, last)));
        let (signed, (header, payload), signature) = parts.context("it is not a JSON Web Token")?;
        let header: Header = from_json(&decode(header)?)?;
        ensure!(header.alg == "RS256", "its algorithm is not RS256");
        Ok(Self { key_id: header.kid, signed, payload: decode(payload)?, signature: decode(signature)? })
    }

    pub fn verify(&self, key: &Key) -> Result<Claims, Refusal> {
        let outcome = key.public.verify(&RSA_PKCS1_2048_8192_SHA256, self.signed.as_bytes(), &self.signature);
        outcome.map_err(|_| Reason::BadSignature.because("the identity token does not bear Google's signature"))?;
        Claims::parse(&self.payload).map_err(|error| Reason::BadProof.because(error.context("the identity token")))
    }

    /// This is for the node, which need not check the signature of its own token.
    pub(super) fn unverified_claims(&self) -> Result<Claims> {
        Claims::parse(&self.payload)
    }
}

impl Claims {
    fn parse(payload: &[u8]) -> Result<Self> {
        let claims: Value = from_json(payload)?;
        ensure!(ISSUERS.contains(&claims.required("iss")?), "its issuer is not Google");
        // Whoever may use a service account can get its token, but only an instance gets this block.
        let block = claims.at("google.compute_engine");
        ensure!(!block.is_null(), "it has no compute_engine block, so it names no instance");
        let time = |name: &str| claims[name].as_u64().with_context(|| format!("its {name} is not a time"));
        Ok(Self {
            instance_id: label(block.required("instance_id")?, "instance_id")?,
            project: block.required("project_id")?.to_owned(),
            place: Place::new(block.required("zone")?, block.required("instance_name")?)?,
            service_account: claims.optional("email")?.filter(|_| claims["email_verified"] == true).map(str::to_owned),
            audience: claims.required("aud")?.to_owned(),
            issued: time("iat")?,
            expires: time("exp")?,
        })
    }

    pub fn check_fresh(&self, audience: &str, now: SystemTime) -> Result<(), Refusal> {
        if self.audience != audience {
            return Err(Reason::StaleProof.because("the identity token is for another challenge or another cluster"));
        }
        check_valid("the identity token", [self.issued, self.expires].map(from_unix_seconds), CLOCK_SKEW, now)
    }

    pub fn identity(&self) -> Identity {
        Identity::new(SOURCE_NAME, &self.instance_id)
    }
}

impl Place {
    pub(super) fn new(zone: &str, name: &str) -> Result<Self> {
        Ok(Self { zone: label(zone, "zone")?, name: label(name, "instance_name")? })
    }

    pub fn zone(&self) -> &str {
        &self.zone
    }

    pub fn name(&self) -> &str {
        &self.name
    }
}

impl KeySet {
    /// A JSON Web Key Set. Keys of other kinds are passed over.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let set: Value = from_json(json)?;
        let keys: Vec<_> = set.items("keys").iter().filter_map(|key| Key::parse(key).ok()).collect();
        ensure!(!keys.is_empty(), "the reply holds no RSA key");
        Ok(Self(keys))
    }

    pub fn find(&self, id: &str) -> Option<&Key> {
        self.0.iter().find(|key| key.id == id)
    }
}

impl Key {
    fn parse(key: &Value) -> Result<Self> {
        ensure!(key["kty"] == "RSA", "not an RSA key");
        let number = |name| decode(key.required(name)?.trim_end_matches('='));
        let public = RsaPublicKeyComponents { n: number("n")?, e: number("e")? };
        Ok(Self { id: key.required("kid")?.to_owned(), public })
    }
}

fn label(text: &str, what: &str) -> Result<String> {
    let is_plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    ensure!(is_plain && (1..=63).contains(&text.len()), "its {what} is malformed");
    Ok(text.to_owned())
}

fn decode(text: &str) -> Result<Vec<u8>> {
    URL_SAFE_NO_PAD.decode(text).map_err(|_| anyhow!("it is not valid base64url"))
}
