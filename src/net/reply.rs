//! A whole HTTP response.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::HeaderMap;
use zeroize::Zeroizing;

use crate::base::json::Fields;
use crate::base::text::{excerpt, from_json, from_value};

const MALFORMED: &str = "malformed reply";

pub struct Reply {
    pub status: u16,
    pub body: Zeroizing<Vec<u8>>,
    pub(super) headers: HeaderMap,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    pub fn is_transient(&self) -> bool {
        self.status == 429 || self.status >= 500
    }

    pub fn retry_after(&self) -> Duration {
        let seconds = self.header("Retry-After").and_then(|value| value.trim().parse::<u32>().ok());
        Duration::from_secs(seconds.unwrap_or(0).into())
    }

    /// Turns any status but 2xx into an error that says what the service said.
    pub fn success(self) -> Result<Self> {
        if self.is_success() { Ok(self) } else { Err(anyhow!("status {}: {}", self.status, self.complaint())) }
    }

    /// The message of an error reply from Azure or Google Cloud, from Kubernetes, or from an OAuth server.
    pub fn complaint(&self) -> String {
        let body = self.value().unwrap_or_default();
        let message =
            ["error.message", "message", "error_description"].iter().find_map(|path| body.required(path).ok());
        excerpt(message.unwrap_or(&String::from_utf8_lossy(&self.body)))
    }

    pub fn text(&self) -> Result<&str> {
        str::from_utf8(&self.body).context("the reply is not text")
    }

    pub fn value(&self) -> Result<Value> {
        from_json(&self.body).context(MALFORMED)
    }

    /// This builds a tree of the whole reply, which a node could make huge. For objects that a node can write, use
    /// `Api::read`.
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        from_value(self.value()?).context(MALFORMED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_services_explanation_is_found() {
        for (body, complaint) in [
            (r#"{"kind": "Status", "message": "forbidden"}"#, "forbidden"),
            (r#"{"error": {"code": 403, "message": "no permission"}}"#, "no permission"),
            (r#"{"error": "invalid_client", "error_description": "wrong secret"}"#, "wrong secret"),
            (r#"{"error": "unexplained"}"#, r#"{"error": "unexplained"}"#),
            ("Bad Gateway\n", "Bad Gateway"),
        ] {
            let reply = Reply { status: 500, body: body.as_bytes().to_vec().into(), headers: HeaderMap::new() };
            assert_eq!(reply.complaint(), complaint);
        }
    }
}
