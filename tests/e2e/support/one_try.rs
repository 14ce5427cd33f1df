//! An administrator's calls for code that must go on while the API server is away.

use std::time::Duration;

use node_authorizer::base::time::Deadline;
use node_authorizer::kube::kubeconfig::Access;
use node_authorizer::kube::{Api, JSON};

use super::{Cluster, Value};

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct OneTry(pub Api);

impl OneTry {
    pub fn get(&self, path: &str) -> Option<Value> {
        self.call("GET", path, Value::Null)
    }

    /// `None` unless the call succeeded.
    pub fn call(&self, method: &str, path: &str, body: Value) -> Option<Value> {
        self.answer(method, path, body).filter(|(status, _)| *status < 300).map(|(_, reply)| reply)
    }

    /// `None` if no answer came.
    pub fn answer(&self, method: &str, path: &str, body: Value) -> Option<(u16, Value)> {
        let content_type = if method == "PATCH" { "application/merge-patch+json" } else { JSON };
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let call = self.0.call(method, path).body(content_type, body.as_bytes()).limit(1 << 30);
        let reply = call.once(Deadline::after(TIMEOUT)).ok()?;
        Some((reply.status, reply.json().unwrap_or_default()))
    }
}

impl Cluster {
    pub fn one_try(&self) -> OneTry {
        OneTry(Api::new(Access::read(self.file("admin.kubeconfig").as_ref()).unwrap()).unwrap())
    }
}
