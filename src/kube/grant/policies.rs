//! Reading the admission policies back.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{BUILT_IN, Grant, NotGranted, SERVER_USERS};
use crate::base::time::Deadline;
use crate::kube::Api;
use crate::kube::manifest::ADMISSION;

/// Fields that we do not set, and that would take requests out of a policy's reach.
const NARROWING: [&str; 9] = [
    "excludeResourceRules",
    "matchConditions",
    "matchResources",
    "namespaceSelector",
    "objectSelector",
    "paramKind",
    "paramRef",
    "resourceNames",
    "scope",
];

/// Checks that the built-in policies and their bindings are in force for `user`.
pub fn check_installed_policies(api: &Api, user: &str, deadline: Deadline) -> Result<()> {
    for object in Grant::parse(BUILT_IN)?.0.iter().filter(|object| object.body["apiVersion"] == ADMISSION) {
        let title = &object.title;
        let installed = api.get(&object.path, deadline).or_else(|error| {
            // Being forbidden to read it is the grant's fault too.
            let (resource, name) = (object.path.rsplit('/').nth(1), &object.body["metadata"]["name"]);
            let right =
                json!({"verb": "get", "group": "admissionregistration.k8s.io", "resource": resource, "name": name});
            ensure!(api.may(right, deadline)?, NotGranted(format!("the user {user:?} may not read {title}")));
            Err(error.context(format!("cannot read {title}")))
        })?;
        let installed: Value = installed.ok_or_else(|| NotGranted(format!("{title} is missing")))?.json()?;
        ensure!(
            enforces(&installed["spec"], &object.body["spec"], user),
            NotGranted(format!("{title} does not cover the user {user:?}, or has been changed (then delete it first)"))
        );
    }
    Ok(())
}

/// The API server fills in defaults, so only what we set, or what would narrow it, is compared.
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
                // One more word, such as Audit beside Deny, only widens. One more condition narrows.
                && installed[wanted.len()..].iter().all(Value::is_string)
        }
        (Value::String(installed), Value::String(wanted)) if wanted.starts_with(SERVER_USERS) => installed
            .strip_prefix(SERVER_USERS)
            .and_then(|users| serde_json::from_str::<Vec<String>>(users).ok())
            .is_some_and(|users| users.iter().any(|listed| listed == user)),
        _ => installed == wanted,
    }
}
