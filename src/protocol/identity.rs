//! What a machine is called in the audit log, the machines file and a token.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use ring::digest::{SHA256, digest};

use crate::base::text::excerpt;

/// `source:id` in lower case, such as `aws:i-0abc`. It is only a name. `identity::Machine` is one that was proved.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Identity(String);

/// An identity's hash. It is small enough to hold very many of, and short enough for a label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct IdentityKey([u8; 16]);

impl Identity {
    pub fn new(source: &str, id: &str) -> Self {
        Self(format!("{source}:{id}").to_ascii_lowercase())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn source(&self) -> &str {
        self.0.split_once(':').unwrap_or_default().0
    }

    pub fn id(&self) -> &str {
        self.0.split_once(':').unwrap_or_default().1
    }

    pub fn key(&self) -> IdentityKey {
        let hash = digest(&SHA256, self.0.as_bytes());
        IdentityKey(std::array::from_fn(|index| hash.as_ref()[index]))
    }
}

/// Checks only the form. `identity::check_identity` also knows which sources there are.
impl FromStr for Identity {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_plain = |part: &str| {
            !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
        };
        let parts = text.split_once(':').filter(|(source, id)| is_plain(source) && is_plain(id));
        parts
            .map(|(source, id)| Self::new(source, id))
            .with_context(|| format!("{:?} is not an identity such as tpm:HASH or aws:i-0abc", excerpt(text)))
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl IdentityKey {
    pub fn from_hex(text: &str) -> Option<Self> {
        hex::FromHex::from_hex(text).ok().map(Self)
    }
}

impl fmt::Display for IdentityKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}
