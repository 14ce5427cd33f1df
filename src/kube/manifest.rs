//! Kubernetes objects to apply: where each belongs, and applying it.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::Api;
use crate::base::time::Deadline;
use crate::net::encode;

const FIELD_MANAGER: &str = "node-authorizer";
const APPLY_TIMEOUT: Duration = Duration::from_secs(30);

struct Kind {
    name: &'static str,
    api_version: &'static str,
    resource: &'static str,
    namespaced: bool,
}

pub const ADMISSION: &str = "admissionregistration.k8s.io/v1";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// What a grant may hold, in the order of applying it.
static KINDS: [Kind; 7] = [
    Kind::new("ValidatingAdmissionPolicy", ADMISSION, "validatingadmissionpolicies", false),
    Kind::new("ValidatingAdmissionPolicyBinding", ADMISSION, "validatingadmissionpolicybindings", false),
    Kind::new("ServiceAccount", "v1", "serviceaccounts", true),
    Kind::new("Role", RBAC, "roles", true),
    Kind::new("ClusterRole", RBAC, "clusterroles", false),
    Kind::new("RoleBinding", RBAC, "rolebindings", true),
    Kind::new("ClusterRoleBinding", RBAC, "clusterrolebindings", false),
];

impl Kind {
    const fn new(name: &'static str, api_version: &'static str, resource: &'static str, namespaced: bool) -> Self {
        Self { name, api_version, resource, namespaced }
    }
}

pub struct Object {
    /// Objects are applied in this order.
    pub rank: usize,
    pub path: String,
    /// `Kind namespace/name`
    pub title: String,
    pub body: Value,
}

impl Object {
    pub fn for_grant(body: Value) -> Result<Self> {
        let Some((rank, kind)) = KINDS.iter().enumerate().find(|(_, kind)| body["kind"] == kind.name) else {
            let allowed: Vec<_> = KINDS.iter().map(|kind| kind.name).collect();
            bail!("its kind is {}, and a grant may hold only {}", body["kind"], allowed.join(", "));
        };
        let Kind { name: kind_name, api_version, resource, namespaced } = kind;
        ensure!(
            body["apiVersion"] == *api_version,
            "{kind_name} needs apiVersion {api_version}, not {}",
            body["apiVersion"]
        );
        let identifier = |key: &str| {
            let text = body["metadata"][key].as_str().filter(|text| !matches!(text.trim(), "" | "." | ".."));
            text.with_context(|| format!("{kind_name} has no metadata.{key}"))
        };
        let name = identifier("name")?;
        let root = if *api_version == "v1" { "api" } else { "apis" };
        let (scope, title) = if *namespaced {
            let namespace = identifier("namespace")?;
            (format!("/namespaces/{}", encode(namespace)), format!("{kind_name} {namespace}/{name}"))
        } else {
            (String::new(), format!("{kind_name} {name}"))
        };
        let path = format!("/{root}/{api_version}{scope}/{resource}/{}", encode(name));
        Ok(Self { rank, path, title, body })
    }

    /// Has the API server judge the object, and stores nothing.
    pub fn rehearse(&self, api: &Api) -> Result<()> {
        let outcome = self.patch(api, "&dryRun=All")?;
        // A binding is judged against its role, which may be a later part of this same grant.
        if outcome.status == 404 && self.body.get("roleRef").is_some() {
            return Ok(());
        }
        outcome.success().map(drop).with_context(|| format!("the API server refuses {}", self.title))
    }

    pub fn apply(&self, api: &Api) -> Result<()> {
        self.patch(api, "")?.success().map(drop).with_context(|| format!("cannot apply {}", self.title))
    }

    fn patch(&self, api: &Api, options: &str) -> Result<crate::net::Reply> {
        let path = format!("{}?fieldManager={FIELD_MANAGER}&force=true&fieldValidation=Strict{options}", self.path);
        api.send("PATCH", &path, "application/apply-patch+yaml", &self.body, Deadline::after(APPLY_TIMEOUT))
    }
}
