//! The Kubernetes objects in the file that `--azure-identity` names. No I/O.
//!
//! An operator may write this file by hand, and any value in it may be a secret. So a mistake is reported by the name
//! of the field, and never by quoting the value.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use super::namespaces::{Labels, WrittenRule};
use crate::base::secret::Secret;
use crate::base::text::{documents, from_base64, from_json};
use crate::identity::field_types::{Object, OrInvalid, non_empty, null_as_default};

/// Each object as JSON. An object is read whole only once its kind and name show that it is needed.
pub struct Manifests(Vec<Zeroizing<Vec<u8>>>);

/// A field that should hold text. Its type is checked when the field is used, because most kinds of identity use only
/// some of the fields.
#[derive(Default, Deserialize)]
pub struct TextField(Option<OrInvalid<Secret>>);

/// What tells one object from another.
#[derive(Deserialize)]
struct Heading {
    kind: String,
    metadata: Option<OrInvalid<ObjectName>>,
}

#[derive(Deserialize)]
struct ObjectName {
    name: Option<String>,
    namespace: Option<String>,
}

#[derive(Deserialize)]
struct AzureClusterIdentity {
    spec: Option<OrInvalid<Object<IdentitySpec>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct IdentitySpec {
    #[serde(rename = "type")]
    pub identity_type: TextField,
    #[serde(rename = "clientID")]
    pub client_id: TextField,
    #[serde(rename = "tenantID")]
    pub tenant_id: TextField,
    pub client_secret: Option<OrInvalid<Object<SecretReference>>>,
    pub cert_path: TextField,
    pub user_assigned_identity_credentials_path: TextField,
    pub user_assigned_identity_credentials_cloud_type: TextField,
    pub allowed_namespaces: WrittenRule,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SecretReference {
    pub name: TextField,
    pub namespace: TextField,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SecretManifest {
    /// The values are in base64.
    data: SecretEntries,
    string_data: SecretEntries,
}

#[derive(Default, Deserialize)]
struct SecretEntries(Option<OrInvalid<BTreeMap<String, TextField>>>);

#[derive(Deserialize)]
struct Namespace {
    #[serde(default, deserialize_with = "null_as_default")]
    metadata: NamespaceMetadata,
}

#[derive(Default, Deserialize)]
struct NamespaceMetadata {
    labels: Option<OrInvalid<Labels>>,
}

impl Manifests {
    pub fn parse(yaml: &str) -> Result<Self> {
        let mut objects = Vec::new();
        for document in documents(yaml)? {
            objects.push(Zeroizing::new(serde_json::to_vec(&document)?));
        }
        Ok(Self(objects))
    }

    pub fn identity(&self) -> Result<IdentitySpec> {
        let identity: Option<AzureClusterIdentity> = self.only("AzureClusterIdentity", &|_| true)?;
        match identity.context("it holds no AzureClusterIdentity")?.spec {
            Some(OrInvalid::Valid(Object(spec))) => Ok(spec),
            _ => bail!("the AzureClusterIdentity has no spec"),
        }
    }

    /// `None` if the file does not hold the Namespace.
    pub fn labels_of_namespace(&self, name: &str) -> Result<Option<Labels>> {
        let is_wanted = |found: Option<&ObjectName>| found.is_some_and(|found| found.name.as_deref() == Some(name));
        let Some(namespace) = self.only::<Namespace>("Namespace", &is_wanted)? else { return Ok(None) };
        match namespace.metadata.labels {
            None => Ok(Some(Labels::new())),
            Some(OrInvalid::Valid(labels)) => Ok(Some(labels)),
            Some(OrInvalid::Invalid(_)) => bail!("the value of each of the Namespace's labels must be a string"),
        }
    }

    pub fn secret(&self, namespace: &str, name: &str) -> Result<SecretManifest> {
        let is_it =
            |found: &ObjectName| found.name.as_deref() == Some(name) && found.namespace.as_deref() == Some(namespace);
        let secret = self.only("Secret", &|found| found.is_some_and(is_it))?;
        secret.with_context(|| format!("it does not hold the Secret {namespace}/{name}"))
    }

    /// The one object of this kind whose name is wanted. Two such objects are an error, because we would have to guess.
    fn only<T: DeserializeOwned>(
        &self,
        kind: &str,
        is_wanted: &dyn Fn(Option<&ObjectName>) -> bool,
    ) -> Result<Option<T>> {
        let mut found = None;
        for json in &self.0 {
            let Ok(Object::<Heading>(heading)) = from_json(json) else { continue };
            if heading.kind == kind && is_wanted(heading.metadata.as_ref().and_then(OrInvalid::valid)) {
                ensure!(found.is_none(), "it holds more than one {kind} that could be meant; keep one");
                found = Some(from_json(json).with_context(|| format!("the {kind} is malformed"))?);
            }
        }
        Ok(found)
    }
}

impl SecretManifest {
    /// Empty if the Secret has no such key. As in Kubernetes, `stringData` takes precedence over `data`.
    pub fn value(&self, key: &str) -> Result<Zeroizing<Vec<u8>>> {
        if let Some(text) = self.string_data.text_of(key)? {
            return Ok(text.as_bytes().to_vec().into());
        }
        let encoded = self.data.text_of(key)?.unwrap_or_default();
        Ok(from_base64(encoded)?.into())
    }
}

impl SecretEntries {
    fn text_of(&self, key: &str) -> Result<Option<&str>> {
        let Some(OrInvalid::Valid(entries)) = &self.0 else { return Ok(None) };
        match entries.get(key) {
            Some(field) => field.text_if_given(key),
            None => Ok(None),
        }
    }
}

impl TextField {
    /// The trimmed text. As in Cluster API, null and empty text count as absent. `name` is used only in the error.
    pub fn text_if_given(&self, name: &str) -> Result<Option<&str>> {
        match &self.0 {
            None => Ok(None),
            Some(OrInvalid::Valid(text)) => Ok(non_empty(Some(text.expose()))),
            Some(OrInvalid::Invalid(_)) => bail!("{name} must be a string"),
        }
    }

    pub fn text(&self, name: &str) -> Result<&str> {
        self.text_if_given(name)?.with_context(|| format!("{name} is missing"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_of_the_wrong_type_is_named_and_not_quoted() {
        let yaml = "kind: Secret\nmetadata: {name: a, namespace: b}\nstringData: {pin: 123456, word: ' c '}";
        let secret = Manifests::parse(yaml).unwrap().secret("b", "a").unwrap();
        assert_eq!(*secret.value("word").unwrap(), b"c");
        assert_eq!(format!("{:#}", secret.value("pin").unwrap_err()), "pin must be a string");
    }
}
