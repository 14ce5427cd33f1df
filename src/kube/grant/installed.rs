//! Checking that parts of the grant are in force for the user that we run as.

use std::fmt;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::needs::{Needs, Right};
use super::objects::{Grant, Options, SERVER_USERS};
use crate::base::time::Deadline;
use crate::kube::Api;
use crate::kube::manifest::{ADMISSION, Object};

/// Fields that we do not set, and that would take requests out of a policy's reach.
const NARROWING: [&str; 11] = [
    "excludeResourceRules",
    "matchConditions",
    "matchExpressions",
    "matchLabels",
    "matchResources",
    "namespaceSelector",
    "objectSelector",
    "paramKind",
    "paramRef",
    "resourceNames",
    "scope",
];

/// The cause of an error that applying the grant would cure, unlike an outage.
#[derive(Debug)]
pub struct NotGranted(pub String);

impl std::error::Error for NotGranted {}

impl fmt::Display for NotGranted {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

pub struct Installed<'a> {
    api: &'a Api,
    user: &'a str,
    deadline: Deadline,
    /// The built-in grant, without and with serving certificates.
    variants: [Grant; 2],
}

impl<'a> Installed<'a> {
    pub fn new(api: &'a Api, user: &'a str, deadline: Deadline) -> Result<Self> {
        let variant = |serving_certificates| Grant::built_in(Options { serving_certificates });
        Ok(Self { api, user, deadline, variants: [variant(false)?, variant(true)?] })
    }

    pub fn check(&self, needs: &Needs) -> Result<()> {
        self.check_rights(needs.rights)?;
        self.check_policies(needs.policies)
    }

    fn check_rights(&self, rights: &[Right]) -> Result<()> {
        for Right { verb, group, resource: target, namespace, name } in rights {
            let (resource, subresource) = target.split_once('/').unwrap_or((target, ""));
            let attributes = json!({
                "verb": verb, "group": group, "resource": resource, "subresource": subresource,
                "namespace": namespace, "name": name,
            });
            let missing = || format!("the user {:?} may not {verb} {target} {name}", self.user).trim_end().to_owned();
            ensure!(self.api.may(attributes, self.deadline)?, NotGranted(missing()));
        }
        Ok(())
    }

    /// Each named policy, and its binding, must be as one of the variants has it.
    fn check_policies(&self, names: &[&str]) -> Result<()> {
        let variants = &self.variants;
        let is_wanted = |object: &&Object| {
            object.body["apiVersion"] == ADMISSION
                && names.iter().any(|name| object.path.ends_with(&format!("/{name}")))
        };
        for object in variants.iter().take(1).flat_map(|grant| &grant.0).filter(is_wanted) {
            let (title, user, installed) = (&object.title, self.user, self.read(object)?);
            let mut forms = variants.iter().flat_map(|grant| &grant.0).filter(|form| form.path == object.path);
            ensure!(
                forms.any(|form| enforces(&installed["spec"], &form.body["spec"], user)),
                NotGranted(format!(
                    "{title} does not cover the user {user:?}, is another version's, or has been changed (then delete it first)"
                ))
            );
        }
        Ok(())
    }

    fn read(&self, object: &Object) -> Result<Value> {
        let installed = self.api.get(&object.path, self.deadline).or_else(|error| {
            // Being forbidden to read it is the grant's fault too.
            let mut segments = object.path.rsplit('/');
            let (name, resource) = (segments.next().unwrap_or_default(), segments.next().unwrap_or_default());
            self.check_rights(&[Right::to("get", "admissionregistration.k8s.io", resource).named(name)])?;
            Err(error.context(format!("cannot read {}", object.title)))
        })?;
        installed.ok_or_else(|| NotGranted(format!("{} is missing", object.title)))?.json()
    }
}

/// A later Kubernetes may fill in more defaults, so only what we set, or what would narrow it, is compared.
fn enforces(installed: &Value, wanted: &Value, user: &str) -> bool {
    match (installed, wanted) {
        (Value::Object(installed), Value::Object(wanted)) => {
            let is_open = |value: &Value| value == "*" || value.as_object().is_some_and(serde_json::Map::is_empty);
            let adds = |key: &str| !wanted.contains_key(key) && installed.get(key).is_some_and(|value| !is_open(value));
            let has = |(key, wanted): (&String, &Value)| {
                installed.get(key).is_some_and(|installed| key == "message" || enforces(installed, wanted, user))
            };
            !NARROWING.into_iter().any(adds) && wanted.iter().all(has)
        }
        (Value::Array(installed), Value::Array(wanted)) => {
            wanted.len() <= installed.len()
                && installed.iter().zip(wanted).all(|(installed, wanted)| enforces(installed, wanted, user))
                // An added word, such as Audit beside Deny, takes nothing away. An added condition could.
                && installed[wanted.len()..].iter().all(Value::is_string)
        }
        (Value::String(installed), Value::String(wanted)) if wanted.starts_with(SERVER_USERS) => installed
            .strip_prefix(SERVER_USERS)
            .and_then(|users| serde_json::from_str::<Vec<String>>(users).ok())
            .is_some_and(|users| users.iter().any(|listed| listed == user)),
        _ => installed == wanted,
    }
}
