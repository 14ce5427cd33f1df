//! Reading Cluster API's AzureClusterIdentity, and what it refers to.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use zeroize::Zeroizing;

use super::certificate::CertificateBundle;
use super::namespaces::{self, Labels};
use super::principal::{Application, CredentialsFile, Evidence, Principal};
use crate::base::files;
use crate::base::secret::Secret;
use crate::base::text::{documents, excerpt, from_base64, from_json, from_value};
use crate::identity::azure::environment::Environment;
use crate::identity::azure::field::{optional, required};
use crate::identity::cloud::variable;
use crate::net::BaseUrl;

const DEFAULT_FEDERATED_TOKEN_FILE: &str = "/var/run/secrets/azure/tokens/azure-identity-token";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    r#type: Option<String>,
    #[serde(rename = "tenantID")]
    tenant_id: Option<String>,
    #[serde(rename = "clientID")]
    client_id: Option<String>,
    /// It is parsed only for the types that use it.
    #[serde(default)]
    client_secret: Value,
    cert_path: Option<String>,
    user_assigned_identity_credentials_path: Option<String>,
    user_assigned_identity_credentials_cloud_type: Option<String>,
    #[serde(default)]
    allowed_namespaces: Value,
}

/// Any object in the file. Each kind has its own few of these fields.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Object {
    kind: String,
    metadata: ObjectMeta,
    spec: Value,
    data: Option<BTreeMap<String, Value>>,
    string_data: Option<BTreeMap<String, Value>>,
}

/// An object's metadata, or a reference to a Secret.
#[derive(Default, Deserialize)]
struct ObjectMeta {
    name: Option<String>,
    namespace: Option<String>,
    labels: Option<Labels>,
}

/// The file that `userAssignedIdentityCredentialsPath` names.
#[derive(Deserialize)]
struct Credentials {
    tenant_id: Option<String>,
    client_id: Option<String>,
    client_secret: Option<String>,
    authentication_endpoint: Option<String>,
    not_before: Option<String>,
}

pub fn read(path: &Path, cluster_namespace: &str) -> Result<Principal> {
    let text = files::read_text(path)?;
    let read =
        || from_objects(&documents(&text)?.into_iter().map(from_value).collect::<Result<Vec<_>>>()?, cluster_namespace);
    read().with_context(|| path.display().to_string())
}

fn from_objects(objects: &[Object], cluster_namespace: &str) -> Result<Principal> {
    let identity = only(objects, "AzureClusterIdentity", &|_| true)?.context("it holds no AzureClusterIdentity")?;
    let mut spec: Spec = from_value(identity.spec.clone()).context("spec")?;
    let namespace = only(objects, "Namespace", &|metadata| optional(&metadata.name) == Some(cluster_namespace))?;
    let labels = namespace.map(|namespace| namespace.metadata.labels.clone().unwrap_or_default());
    let allowed = namespaces::check(spec.allowed_namespaces.take(), cluster_namespace, labels.as_ref());
    allowed.with_context(|| format!("the namespace {cluster_namespace:?} may not use this identity"))?;

    let cloud = optional(&spec.user_assigned_identity_credentials_cloud_type).map(str::parse).transpose();
    let cloud = cloud.context("spec.userAssignedIdentityCredentialsCloudType")?;
    let client_id = || required(&spec.client_id, "spec.clientID").map(str::to_owned);
    let evidence = match required(&spec.r#type, "spec.type")? {
        "ServicePrincipal" | "ManualServicePrincipal" => Evidence::Password(password(&spec, objects)?),
        "ServicePrincipalCertificate" => Evidence::Certificate(certificate(&spec, objects)?),
        "WorkloadIdentity" => {
            let path = variable("AZURE_FEDERATED_TOKEN_FILE");
            Evidence::FederatedToken(path.as_deref().map_or(DEFAULT_FEDERATED_TOKEN_FILE, str::trim).into())
        }
        "UserAssignedMSI" => return Ok(Principal::Managed { client_id: Some(client_id()?) }),
        "UserAssignedIdentityCredential" => {
            let path = &spec.user_assigned_identity_credentials_path;
            let path = Path::new(required(path, "spec.userAssignedIdentityCredentialsPath")?);
            return from_credentials(&files::read_text(path)?, path, cloud).with_context(|| path.display().to_string());
        }
        unknown => bail!(
            "spec.type {:?} is not one of ServicePrincipal, ManualServicePrincipal, ServicePrincipalCertificate, \
             WorkloadIdentity, UserAssignedMSI, UserAssignedIdentityCredential",
            excerpt(unknown)
        ),
    };
    let tenant = required(&spec.tenant_id, "spec.tenantID")?.parse().context("spec.tenantID")?;
    Ok(Principal::Application(Box::new(Application { tenant, client_id: client_id()?, evidence })))
}

fn from_credentials(json: &str, path: &Path, cloud: Option<&'static Environment>) -> Result<Principal> {
    let content: Credentials = from_json(json.as_bytes()).context("malformed JSON")?;
    let pem = from_base64(required(&content.client_secret, "client_secret")?).context("client_secret")?.into();
    let not_before = parse_time(required(&content.not_before, "not_before")?);
    let file = CredentialsFile {
        path: path.to_owned(),
        cloud,
        authority: BaseUrl::parse_protected(required(&content.authentication_endpoint, "authentication_endpoint")?)
            .context("authentication_endpoint")?,
        not_before: not_before.context("not_before must be an RFC 3339 time, such as 2026-01-31T12:00:00Z")?,
        bundle: CertificateBundle { source: format!("client_secret in {}", path.display()), pem },
    };
    Ok(Principal::Application(Box::new(Application {
        tenant: required(&content.tenant_id, "tenant_id")?.parse().context("tenant_id")?,
        client_id: required(&content.client_id, "client_id")?.to_owned(),
        evidence: Evidence::CredentialsFile(file),
    })))
}

fn password(spec: &Spec, objects: &[Object]) -> Result<Secret> {
    let (source, bytes) = secret_value(spec, objects, &["clientSecret"])?;
    // A Secret made with `echo` ends in a newline, and no client secret does.
    str::from_utf8(bytes.trim_ascii()).ok().map(Secret::new).with_context(|| format!("{source} is not text"))
}

fn certificate(spec: &Spec, objects: &[Object]) -> Result<CertificateBundle> {
    let (source, pem) = match optional(&spec.cert_path) {
        Some(path) => (path.to_owned(), files::read(path.as_ref()).context("spec.certPath")?),
        // Cluster API reads the first key, but its guide tells people to write the second.
        None => secret_value(spec, objects, &["clientSecret", "certificate"])?,
    };
    Ok(CertificateBundle { source, pem })
}

/// Finds the first of `keys` in the identity's Secret. Returns a description of it for messages, and its value.
fn secret_value(spec: &Spec, objects: &[Object], keys: &[&str]) -> Result<(String, Zeroizing<Vec<u8>>)> {
    // serde's own message is dropped, because people put the secret itself here by mistake.
    let reference = from_value::<ObjectMeta>(spec.client_secret.clone()).ok();
    let reference = reference.context("spec.clientSecret must be a Secret's name and namespace")?;
    let name = required(&reference.name, "spec.clientSecret.name")?;
    let namespace = required(&reference.namespace, "spec.clientSecret.namespace")?;
    let is_named = |it: &ObjectMeta| optional(&it.name) == Some(name) && optional(&it.namespace) == Some(namespace);
    let secret = only(objects, "Secret", &is_named)?;
    let secret = secret.with_context(|| format!("it does not hold the Secret {namespace}/{name}"))?;
    for key in keys {
        let source = format!("{key} in the Secret {namespace}/{name}");
        // The type is checked here and not by serde, whose message would quote a secret that looks like a number.
        let [plain, encoded] = [&secret.string_data, &secret.data].map(|entries| {
            let value = entries.as_ref().and_then(|entries| entries.get(*key)).filter(|value| !value.is_null());
            value.map_or(Some(""), Value::as_str).with_context(|| format!("{source} must be a string"))
        });
        let bytes = match plain?.trim() {
            "" => from_base64(encoded?).with_context(|| source.clone())?,
            text => text.as_bytes().to_vec(),
        };
        if !bytes.trim_ascii().is_empty() {
            return Ok((source, bytes.into()));
        }
    }
    bail!("the Secret {namespace}/{name} has no {}", keys.join(" or "))
}

/// The one object of that kind whose metadata is wanted. Two are an error, because we would have to guess.
fn only<'a>(objects: &'a [Object], kind: &str, is_wanted: &dyn Fn(&ObjectMeta) -> bool) -> Result<Option<&'a Object>> {
    let mut found = objects.iter().filter(|object| object.kind == kind && is_wanted(&object.metadata));
    let first = found.next();
    ensure!(found.next().is_none(), "it holds more than one {kind} that could be meant; keep one");
    Ok(first)
}

/// Reads an RFC 3339 time. The offset is applied here, because humantime knows only UTC.
fn parse_time(text: &str) -> Option<SystemTime> {
    let utc = |clock: &str| humantime::parse_rfc3339_weak(clock).ok();
    if text.ends_with('Z') {
        return utc(text);
    }
    let (clock, offset) = text.split_at_checked(text.len().checked_sub("+00:00".len())?)?;
    let (hours, minutes) = offset.strip_prefix(['+', '-'])?.split_once(':')?;
    let minutes = u64::from(hours.parse::<u8>().ok()?) * 60 + u64::from(minutes.parse::<u8>().ok()?);
    let distance = Duration::from_secs(minutes * 60);
    if offset.starts_with('+') { utc(clock)?.checked_sub(distance) } else { utc(clock)?.checked_add(distance) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_may_have_an_offset() {
        let noon = humantime::parse_rfc3339("2026-01-31T12:00:00Z").ok();
        for text in ["2026-01-31 12:00:00Z", "2026-01-31T17:30:00+05:30", "2026-01-31T05:00:00.000-07:00"] {
            assert_eq!(parse_time(text), noon, "{text}");
        }
        for text in ["", "Z", "2026-01-31", "2026-01-31T12:00:00", "2026-01-31T12:00:00+0530", "ééééé"] {
            assert_eq!(parse_time(text), None, "{text}");
        }
    }
}
