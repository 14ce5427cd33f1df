//! The Instance Metadata Service.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::base::time::Deadline;
use crate::identity::cloud::Denied;
use crate::net::{BaseUrl, Http, Reply, form};

const DEFAULT_URL: &str = "http://169.254.169.254";
const TOKEN_ROUTE: &str = "identity/oauth2/token";
const API_VERSION: (&str, &str) = ("api-version", "2021-02-01");

pub struct Metadata(Http);

impl Metadata {
    pub fn new(url: Option<&BaseUrl>) -> Result<Self> {
        Http::local(url.cloned().map_or_else(|| DEFAULT_URL.parse(), Ok)?).map(Self)
    }

    /// What the service says of this machine. None of it is signed.
    pub fn compute(&self, deadline: Deadline) -> Result<Value> {
        self.get("instance/compute", &[API_VERSION], deadline, &|_| false)?.value()
    }

    /// Asks again while `is_outdated` holds for the reply.
    pub fn attested(&self, nonce: &str, deadline: Deadline, is_outdated: &dyn Fn(&Reply) -> bool) -> Result<Reply> {
        self.get("attested/document", &[API_VERSION, ("nonce", nonce)], deadline, is_outdated)
    }

    /// An access token of one of this machine's managed identities.
    pub fn token(&self, audience: &str, client_id: Option<&str>, deadline: Deadline) -> Result<Reply> {
        let mut query = vec![("api-version", "2018-02-01"), ("resource", audience)];
        query.extend(client_id.map(|id| ("client_id", id)));
        self.get(TOKEN_ROUTE, &query, deadline, &|_| false)
    }

    fn get(
        &self,
        route: &str,
        query: &[(&str, &str)],
        deadline: Deadline,
        is_outdated: &dyn Fn(&Reply) -> bool,
    ) -> Result<Reply> {
        // The service answers 404 and 410 while it starts or is being updated.
        let again = |reply: &Reply| reply.is_transient() || matches!(reply.status, 404 | 410) || is_outdated(reply);
        let path = format!("/metadata/{route}?{}", form(query));
        let reply = self.0.call("GET", &path).header("Metadata", "true").send_retrying(deadline, &again);
        let checked = reply.and_then(|reply| match reply.status {
            400 if route == TOKEN_ROUTE => {
                Err(Denied(format!("{}; assign the identity to this machine", reply.complaint())).into())
            }
            _ => reply.success(),
        });
        checked.with_context(|| format!("cannot get {route} from Azure's metadata service"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_azures_link_local_address() {
        assert_eq!(Metadata::new(None).unwrap().0.base().to_string(), "http://169.254.169.254");
    }
}
