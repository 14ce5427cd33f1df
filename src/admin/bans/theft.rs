//! What is left to do once a stolen machine is shut out.

use std::collections::BTreeSet;

use log::warn;
use serde_json::Value;

use crate::admin::Say;
use crate::kube::{Api, Part};
use crate::protocol::NodeName;

/// The fields of a pod that hold a Secret's name, as a string or under `name`.
const SECRET_FIELDS: [&str; 6] =
    ["secretName", "secret", "secretRef", "secretKeyRef", "nodePublishSecretRef", "imagePullSecrets"];

pub fn say_next_steps(api: &Api, name: &NodeName, say: Say) {
    let mut exposed = BTreeSet::new();
    let listed =
        api.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{name}"), Part::Whole, &mut |pod: Value| {
            let namespace = pod["metadata"]["namespace"].as_str().unwrap_or_default();
            let account = pod["spec"]["serviceAccountName"].as_str();
            exposed.extend(account.map(|account| format!("ServiceAccount {namespace}/{account}")));
            find_secrets("", &pod["spec"], &mut |secret| exposed.extend([format!("Secret {namespace}/{secret}")]));
        });
    say("");
    say(&format!("If {name} was stolen, delete its Node and its pods, because it can still read what they use:"));
    say(&format!(r#"  kubectl patch node {name} --type merge --patch '{{"metadata":{{"finalizers":null}}}}'"#));
    say(&format!("  kubectl delete node {name}"));
    say(&format!("  kubectl delete pods --all-namespaces --field-selector spec.nodeName={name} --force"));
    if !exposed.is_empty() {
        say("Then replace the Secrets that it has had, and check what was done with the service accounts:");
        exposed.iter().for_each(|object| say(&format!("  {object}")));
    }
    if let Err(error) = listed {
        warn!("before you delete the pods of {name}, note the Secrets that they use: {error:#}");
    }
}

/// `value` stands under `field`, perhaps in a list.
fn find_secrets(field: &str, value: &Value, found: &mut dyn FnMut(&str)) {
    if let Some(secret) = value.as_str().or(value["name"].as_str()).filter(|_| SECRET_FIELDS.contains(&field)) {
        found(secret);
    }
    match value {
        Value::Array(items) => items.iter().for_each(|item| find_secrets(field, item, found)),
        Value::Object(fields) => fields.iter().for_each(|(field, value)| find_secrets(field, value, found)),
        _ => {}
    }
}
