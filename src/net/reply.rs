//! A whole HTTP response.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::HeaderMap;
use zeroize::Zeroizing;

use crate::base::text::{excerpt, from_json};

pub struct Reply {
    pub status: u16,
    pub body: Zeroizing<Vec<u8>>,
    pub(super) headers: HeaderMap,
}

/// Kubernetes explains an error in `message`, and an OAuth server in `error_description`.
#[derive(Deserialize)]
struct Complaint {
    message: Option<String>,
    error_description: Option<String>,
}

/// Azure and Google Cloud wrap their explanation in an object.
#[derive(Deserialize)]
struct WrappedComplaint {
    error: Complaint,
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

    /// The message of an error reply from Kubernetes, a cloud or an OAuth server.
    pub fn complaint(&self) -> String {
        let complaint =
            from_json(&self.body).map(|WrappedComplaint { error }| error).or_else(|_| from_json(&self.body));
        let message = complaint.ok().and_then(|complaint| complaint.message.or(complaint.error_description));
        excerpt(&message.unwrap_or_else(|| String::from_utf8_lossy(&self.body).into_owned()))
    }

    pub fn text(&self) -> Result<&str> {
        str::from_utf8(&self.body).context("the reply is not text")
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        from_json(&self.body).context("malformed reply")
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
