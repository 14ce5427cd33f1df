//! What the API server's errors mean.

use std::fmt;

use anyhow::Result;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::net::Reply;

/// The cause of an error when the API server has said no. Unlike an outage, asking again will not help.
#[derive(Debug)]
pub struct Rejected(pub String);

impl std::error::Error for Rejected {}

impl fmt::Display for Rejected {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Turns any status but 2xx into an error, which is a [`Rejected`] unless the cause may pass.
pub fn accepted(reply: Reply) -> Result<Reply> {
    let is_definite = !reply.is_transient();
    reply.success().map_err(|error| if is_definite { Rejected(error.to_string()).into() } else { error })
}

/// Like [`accepted`], with `None` if the object at `path` does not exist.
pub(super) fn found(reply: Reply, path: &str) -> Result<Option<Reply>> {
    // A 404 from a proxy in the way, or for a wrong path in the URL, must not make a name look free.
    let name = percent_decode_str(path.rsplit('/').next().unwrap_or_default()).decode_utf8_lossy();
    if is_not_found(&reply, &name) { Ok(None) } else { accepted(reply).map(Some) }
}

/// Whether the API server itself says that the object with this name does not exist.
pub fn is_not_found(reply: &Reply, name: &str) -> bool {
    reply.status == 404 && names_missing_object(&reply.body, name)
}

/// The API server also says `NotFound` for a path that it does not know, but then it names no object.
fn names_missing_object(body: &[u8], name: &str) -> bool {
    let status: Value = serde_json::from_slice(body).unwrap_or_default();
    status["kind"] == "Status" && status["reason"] == "NotFound" && status["details"]["name"] == name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_api_servers_word_on_that_very_object_counts() {
        for (body, expected) in [
            (r#"{"kind": "Status", "reason": "NotFound", "details": {"name": "a", "kind": "nodes"}}"#, true),
            (r#"{"kind": "Status", "reason": "NotFound", "details": {"name": "kube-system"}}"#, false),
            (r#"{"kind": "Status", "reason": "NotFound", "details": {}}"#, false),
            (r#"{"reason": "NotFound", "details": {"name": "a"}}"#, false),
            ("404 page not found", false),
        ] {
            assert_eq!(names_missing_object(body.as_bytes(), "a"), expected, "{body}");
        }
    }
}
