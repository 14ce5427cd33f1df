//! Reading Cluster API's AzureClusterIdentity, and what it refers to.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use zeroize::Zeroizing;

use super::certificate::CertificateBundle;
use super::namespaces;
use super::principal::{Application, CredentialsFile, Evidence, Principal};
use crate::base::files;
use crate::base::secret::Secret;
use crate::base::text::{documents, excerpt, from_base64, from_json};
use crate::identity::azure::environment::Environment;
use crate::identity::azure::{optional, required};
use crate::identity::cloud::variable;
use crate::net::BaseUrl;

const DEFAULT_FEDERATED_TOKEN_FILE: &str = "/var/run/secrets/azure/tokens/azure-identity-token";
const CLOUD_TYPE: &str = "spec.userAssignedIdentityCredentialsCloudType";

pub fn read(path: &Path, cluster_namespace: &str) -> Result<Principal> {
    let objects = documents(&files::read_text(path)?);
    objects.and_then(|objects| from_objects(&objects, cluster_namespace)).with_context(|| path.display().to_string())
}

fn from_objects(objects: &[Value], cluster_namespace: &str) -> Result<Principal> {
    let identity = only(objects, "AzureClusterIdentity", &|_| true)?.context("it holds no AzureClusterIdentity")?;
    let namespace = only(objects, "Namespace", &|metadata| metadata["name"] == cluster_namespace)?;
    let allowed = namespaces::check(&identity["spec"]["allowedNamespaces"], cluster_namespace, namespace);
    allowed.with_context(|| format!("the namespace {cluster_namespace:?} may not use this identity"))?;

    let cloud = optional(identity, CLOUD_TYPE)?.map(str::parse).transpose().context(CLOUD_TYPE)?;
    let evidence = match required(identity, "spec.type")? {
        "ServicePrincipal" | "ManualServicePrincipal" => Evidence::Password(password(identity, objects)?),
        "ServicePrincipalCertificate" => Evidence::Certificate(certificate(identity, objects)?),
        "WorkloadIdentity" => {
            let path = variable("AZURE_FEDERATED_TOKEN_FILE");
            Evidence::FederatedToken(path.as_deref().map_or(DEFAULT_FEDERATED_TOKEN_FILE, str::trim).into())
        }
        "UserAssignedMSI" => {
            return Ok(Principal::Managed { client_id: Some(required(identity, "spec.clientID")?.to_owned()) });
        }
        "UserAssignedIdentityCredential" => {
            let path = Path::new(required(identity, "spec.userAssignedIdentityCredentialsPath")?);
            return from_credentials(&files::read_text(path)?, path, cloud).with_context(|| path.display().to_string());
        }
        unknown => bail!(
            "spec.type {:?} is not one of ServicePrincipal, ManualServicePrincipal, ServicePrincipalCertificate, \
             WorkloadIdentity, UserAssignedMSI, UserAssignedIdentityCredential",
            excerpt(unknown)
        ),
    };
    application(identity, "spec.tenantID", "spec.clientID", evidence)
}

fn from_credentials(json: &str, path: &Path, cloud: Option<&'static Environment>) -> Result<Principal> {
    let content: Value = from_json(json.as_bytes()).context("malformed JSON")?;
    let pem = from_base64(required(&content, "client_secret")?).context("client_secret")?.into();
    let not_before = parse_time(required(&content, "not_before")?);
    let file = CredentialsFile {
        path: path.to_owned(),
        cloud,
        authority: BaseUrl::parse_protected(required(&content, "authentication_endpoint")?)
            .context("authentication_endpoint")?,
        not_before: not_before.context("not_before must be an RFC 3339 time, such as 2026-01-31T12:00:00Z")?,
        bundle: CertificateBundle { source: format!("client_secret in {}", path.display()), pem },
    };
    application(&content, "tenant_id", "client_id", Evidence::CredentialsFile(file))
}

fn application(object: &Value, tenant: &'static str, client_id: &str, evidence: Evidence) -> Result<Principal> {
    Ok(Principal::Application(Box::new(Application {
        tenant: required(object, tenant)?.parse().context(tenant)?,
        client_id: required(object, client_id)?.to_owned(),
        evidence,
    })))
}

fn password(identity: &Value, objects: &[Value]) -> Result<Secret> {
    let (source, bytes) = secret_value(identity, objects, &["clientSecret"])?;
    // A Secret made with `echo` ends in a newline, and no client secret does.
    str::from_utf8(bytes.trim_ascii()).ok().map(Secret::new).with_context(|| format!("{source} is not text"))
}

fn certificate(identity: &Value, objects: &[Value]) -> Result<CertificateBundle> {
    let (source, pem) = match optional(identity, "spec.certPath")? {
        Some(path) => (path.to_owned(), files::read(path.as_ref()).context("spec.certPath")?),
        // Cluster API reads the first key, and its guide tells people to write the second.
        None => secret_value(identity, objects, &["clientSecret", "certificate"])?,
    };
    Ok(CertificateBundle { source, pem })
}

/// The first of `keys` that the identity's Secret has, after words that say which it was.
fn secret_value(identity: &Value, objects: &[Value], keys: &[&str]) -> Result<(String, Zeroizing<Vec<u8>>)> {
    ensure!(!identity["spec"]["clientSecret"].is_string(), "spec.clientSecret must be a Secret's name and namespace");
    let name = required(identity, "spec.clientSecret.name")?;
    let namespace = required(identity, "spec.clientSecret.namespace")?;
    let secret = only(objects, "Secret", &|metadata| metadata["name"] == name && metadata["namespace"] == namespace)?;
    let secret = secret.with_context(|| format!("it does not hold the Secret {namespace}/{name}"))?;
    for key in keys {
        let source = format!("{key} in the Secret {namespace}/{name}");
        let bytes = match optional(secret, &format!("stringData.{key}"))? {
            Some(text) => text.as_bytes().to_vec(),
            None => {
                let encoded = optional(secret, &format!("data.{key}"))?.unwrap_or_default();
                from_base64(encoded).with_context(|| source.clone())?
            }
        };
        if !bytes.trim_ascii().is_empty() {
            return Ok((source, bytes.into()));
        }
    }
    bail!("the Secret {namespace}/{name} has no {}", keys.join(" or "))
}

/// The object of that kind whose metadata is wanted. Two would leave us guessing.
fn only<'a>(objects: &'a [Value], kind: &str, is_wanted: &dyn Fn(&Value) -> bool) -> Result<Option<&'a Value>> {
    let mut found = objects.iter().filter(|object| object["kind"] == kind && is_wanted(&object["metadata"]));
    let first = found.next();
    ensure!(found.next().is_none(), "it holds more than one {kind} that could be meant; keep one");
    Ok(first)
}

/// RFC 3339. humantime knows only UTC.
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
