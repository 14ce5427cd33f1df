//! The server's RBAC and admission policies: checking a grant, and applying it.

mod policies;

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

pub use policies::check_installed_policies;

use super::Api;
use crate::base::text::documents;
use crate::base::time::Deadline;
use crate::net::encode;

pub const BUILT_IN: &str = include_str!("grant.yaml");

pub const SERVICE_ACCOUNT_USER: &str = "system:serviceaccount:kube-system:node-authorizer";
/// The start of the policy expression that lists the users under which servers run.
const SERVER_USERS: &str = "request.userInfo.username in ";
const FIELD_MANAGER: &str = "node-authorizer";
const APPLY_TIMEOUT: Duration = Duration::from_secs(30);

struct Kind {
    name: &'static str,
    api_version: &'static str,
    resource: &'static str,
    namespaced: bool,
}

const ADMISSION: &str = "admissionregistration.k8s.io/v1";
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

/// The cause of an error that applying the grant would cure, unlike an outage.
#[derive(Debug)]
pub struct NotGranted(pub String);

impl std::error::Error for NotGranted {}

impl fmt::Display for NotGranted {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// Objects that passed every check, in the order of applying them.
pub struct Grant(pub Vec<Object>);

pub struct Object {
    rank: usize,
    path: String,
    /// `Kind namespace/name`
    pub title: String,
    body: Value,
}

impl Grant {
    pub fn parse(text: &str) -> Result<Self> {
        let checked = documents(text)?
            .into_iter()
            .zip(1..)
            .map(|(body, position)| Object::check(body).with_context(|| format!("object {position}")));
        let mut objects = checked.collect::<Result<Vec<_>>>()?;
        ensure!(!objects.is_empty(), "the grant has no objects");
        for (position, object) in objects.iter().enumerate() {
            ensure!(
                objects[..position].iter().all(|other| other.path != object.path),
                "{} is there twice",
                object.title
            );
        }
        objects.sort_by_key(|object| object.rank);
        Ok(Self(objects))
    }

    /// Gives each user the service account's rights, and puts it under the same policies.
    pub fn add_users(&mut self, users: &[String]) {
        let listing = |users: &[&str]| format!("{SERVER_USERS}{}", json!(users));
        let all: Vec<_> = [SERVICE_ACCOUNT_USER].into_iter().chain(users.iter().map(String::as_str)).collect();
        let account = json!({"kind": "ServiceAccount", "name": "node-authorizer", "namespace": "kube-system"});
        for object in &mut self.0 {
            if let Some(Value::Array(subjects)) = object.body.get_mut("subjects")
                && subjects.contains(&account)
            {
                let subject = |name| json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "User", "name": name});
                subjects.extend(users.iter().map(subject));
            }
            for list in ["/spec/variables", "/spec/matchConditions"] {
                let entries = object.body.pointer_mut(list).and_then(Value::as_array_mut).into_iter().flatten();
                for entry in entries.filter(|entry| entry["expression"] == listing(&[SERVICE_ACCOUNT_USER])) {
                    entry["expression"] = listing(&all).into();
                }
            }
        }
    }

    pub fn to_yaml(&self) -> Result<String> {
        self.0.iter().map(|object| Ok(format!("---\n{}", yaml_serde::to_string(&object.body)?))).collect()
    }
}

impl Object {
    fn check(body: Value) -> Result<Self> {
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
