//! Requests to the API server.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::kubeconfig::Access;
use super::objects::Node;
use crate::base::secret::Secret;
use crate::base::time::Deadline;
use crate::net::{BaseUrl, Call, Http, Reply, Route, Trust};
use crate::pki::Certificate;
use crate::protocol::NodeName;

pub const JSON: &str = "application/json";

/// Far above a real Node or policy.
const MAX_OBJECT_BYTES: u64 = 4 << 20;

pub struct Api {
    http: Http,
    authorization: Option<Secret>,
    pub roots: Vec<Certificate>,
    /// When one of these changes, connect again.
    pub files: Vec<PathBuf>,
}

impl Api {
    /// By the kubeconfig or, with none, by the pod's service account.
    pub fn connect(kubeconfig: Option<&Path>) -> Result<Self> {
        match kubeconfig {
            Some(path) => Self::new(Access::read(path)?).with_context(|| format!("kubeconfig {}", path.display())),
            None => Self::new(Access::in_pod()?),
        }
    }

    pub fn new(access: Access) -> Result<Self> {
        if let Some(key) = access.unsupported {
            bail!("`{key}` is not supported; use a verified server, and a token or a client certificate");
        }
        ensure!(access.server.https, "the server must start with https://, because tokens travel over it");
        ensure!(
            access.token.is_some() || access.credential.is_some(),
            "the user has no token and no client certificate"
        );
        if let Some(credential) = &access.credential {
            credential.check_usable_for_tls().context("client-certificate")?;
        }
        let mut base: BaseUrl = access.server.clone();
        let route = match (&access.proxy, access.server_name) {
            (Some(_), Some(_)) => bail!("proxy-url and tls-server-name are not supported together"),
            (Some(proxy), None) => Route::Proxy(proxy.expose()),
            (None, Some(name)) => {
                base.host = name;
                Route::Host(&access.server)
            }
            (None, None) => Route::Environment,
        };
        let trust = Trust { roots: access.roots.as_deref(), credential: access.credential.as_ref() };
        Ok(Self {
            http: Http::new(base, trust, route)?,
            authorization: access.token.as_ref().map(Secret::bearer),
            roots: access.roots.unwrap_or_default(),
            files: access.files,
        })
    }

    pub fn call<'a>(&'a self, method: &'a str, path: &'a str) -> Call<'a> {
        let call = self.http.call(method, path).header("Accept", JSON).limit(MAX_OBJECT_BYTES);
        match &self.authorization {
            Some(authorization) => call.header("Authorization", authorization.expose()),
            None => call,
        }
    }

    /// Waits out 429. Other failures are for the caller, who may have another replica to turn to.
    pub fn send(
        &self,
        method: &str,
        path: &str,
        content_type: &str,
        body: &Value,
        deadline: Deadline,
    ) -> Result<Reply> {
        let body = Secret::new(body.to_string());
        self.call(method, path).body(content_type, body.expose().as_bytes()).send_retrying(deadline, &is_throttled)
    }

    /// `None` if the object does not exist.
    pub fn get(&self, path: &str, deadline: Deadline) -> Result<Option<Reply>> {
        let reply = self.call("GET", path).send_retrying(deadline, &is_throttled)?;
        // A 404 from a proxy in the way must not make a name look free.
        if reply.status == 404 && reply.json::<Value>().is_ok_and(|status| status["reason"] == "NotFound") {
            return Ok(None);
        }
        reply.success().map(Some)
    }

    pub fn node(&self, name: &NodeName, deadline: Deadline) -> Result<Option<Node>> {
        let node = self.get(&format!("/api/v1/nodes/{name}"), deadline);
        node.and_then(|reply| reply.map(|reply| reply.json()).transpose())
            .with_context(|| format!("cannot read Node {name}"))
    }

    pub fn user_name(&self, deadline: Deadline) -> Result<String> {
        let review = self.review("authentication.k8s.io/v1/selfsubjectreviews", json!({}), deadline)?;
        Ok(review["status"]["userInfo"]["username"].as_str().context("the API server did not name us")?.to_owned())
    }

    /// Whether we may do what these `resourceAttributes` describe.
    pub fn may(&self, attributes: Value, deadline: Deadline) -> Result<bool> {
        let question = json!({"spec": {"resourceAttributes": attributes}});
        let review = self.review("authorization.k8s.io/v1/selfsubjectaccessreviews", question, deadline)?;
        Ok(review["status"]["allowed"] == true)
    }

    fn review(&self, resource: &str, question: Value, deadline: Deadline) -> Result<Value> {
        self.send("POST", &format!("/apis/{resource}"), JSON, &question, deadline)?.success()?.json()
    }
}

fn is_throttled(reply: &Reply) -> bool {
    reply.status == 429
}
