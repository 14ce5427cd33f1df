//! Reading Cluster API's AzureClusterIdentity, and what it refers to.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use zeroize::Zeroizing;

use super::certificate::CertificateBundle;
use super::namespaces::{self, Labels};
use super::principal::{Application, CredentialsFile, Evidence, Principal};
use crate::base::files;
use crate::base::json::Fields;
use crate::base::secret::Secret;
use crate::base::text::{documents, excerpt, from_base64, from_json, from_value};
use crate::identity::azure::environment::Environment;
use crate::identity::cloud::variable;
use crate::net::BaseUrl;

const DEFAULT_FEDERATED_TOKEN_FILE: &str = "/var/run/secrets/azure/tokens/azure-identity-token";

pub fn read(path: &Path, cluster_namespace: &str) -> Result<Principal> {
    let objects = documents(&files::read_text(path)?);
    objects.and_then(|objects| from_objects(&objects, cluster_namespace)).with_context(|| path.display().to_string())
}

fn from_objects(objects: &[Value], cluster_namespace: &str) -> Result<Principal> {
    let identity = only(objects, "AzureClusterIdentity", &|_| true)?.context("it holds no AzureClusterIdentity")?;
    let namespace = only(objects, "Namespace", &|metadata| metadata["name"] == cluster_namespace)?;
    let labels = namespace.map(|namespace| from_value::<Option<Labels>>(namespace.at("metadata.labels").clone()));
    let labels = labels.transpose().context("the Namespace's labels")?.map(Option::unwrap_or_default);
    namespaces::check(identity.at("spec.allowedNamespaces").clone(), cluster_namespace, labels.as_ref())
        .with_context(|| format!("the namespace {cluster_namespace:?} may not use this identity"))?;

    const CLOUD_TYPE: &str = "spec.userAssignedIdentityCredentialsCloudType";
    let cloud = identity.optional(CLOUD_TYPE)?.map(str::parse).transpose().context(CLOUD_TYPE)?;
    let client_id = || identity.required("spec.clientID").map(str::to_owned);
    let evidence = match identity.required("spec.type")? {
        "ServicePrincipal" | "ManualServicePrincipal" => Evidence::Password(password(identity, objects)?),
        "ServicePrincipalCertificate" => Evidence::Certificate(certificate(identity, objects)?),
        "WorkloadIdentity" => {
            let path = variable("AZURE_FEDERATED_TOKEN_FILE");
            Evidence::FederatedToken(path.as_deref().map_or(DEFAULT_FEDERATED_TOKEN_FILE, str::trim).into())
        }
        "UserAssignedMSI" => return Ok(Principal::Managed { client_id: Some(client_id()?) }),
        "UserAssignedIdentityCredential" => {
            let path = Path::new(identity.required("spec.userAssignedIdentityCredentialsPath")?);
            return from_credentials(&files::read_text(path)?, path, cloud).with_context(|| path.display().to_string());
        }
        unknown => bail!(
            "spec.type {:?} is not one of ServicePrincipal, ManualServicePrincipal, ServicePrincipalCertificate, \
             WorkloadIdentity, UserAssignedMSI, UserAssignedIdentityCredential",
            excerpt(unknown)
        ),
    };
    let tenant = identity.required("spec.tenantID")?.parse().context("spec.tenantID")?;
    Ok(Principal::Application(Box::new(Application { tenant, client_id: client_id()?, evidence })))
}

fn from_credentials(json: &str, path: &Path, cloud: Option<&'static Environment>) -> Result<Principal> {
    let content: Value = from_json(json.as_bytes()).context("malformed JSON")?;
    let pem = from_base64(content.required("client_secret")?).context("client_secret")?.into();
    let not_before = parse_time(content.required("not_before")?);
    let file = CredentialsFile {
        path: path.to_owned(),
        cloud,
        authority: BaseUrl::parse_protected(content.required("authentication_endpoint")?)
            .context("authentication_endpoint")?,
        not_before: not_before.context("not_before must be an RFC 3339 time, such as 2026-01-31T12:00:00Z")?,
        bundle: CertificateBundle { source: format!("client_secret in {}", path.display()), pem },
    };
    Ok(Principal::Application(Box::new(Application {
        tenant: content.required("tenant_id")?.parse().context("tenant_id")?,
        client_id: content.required("client_id")?.to_owned(),
        evidence: Evidence::CredentialsFile(file),
    })))
}

fn password(identity: &Value, objects: &[Value]) -> Result<Secret> {
    let (source, bytes) = secret_value(identity, objects, &["clientSecret"])?;
    // A Secret made with `echo` ends in a newline, and no client secret does.
    str::from_utf8(bytes.trim_ascii()).ok().map(Secret::new).with_context(|| format!("{source} is not text"))
}

fn certificate(identity: &Value, objects: &[Value]) -> Result<CertificateBundle> {
    let (source, pem) = match identity.optional("spec.certPath")? {
        Some(path) => (path.to_owned(), files::read(path.as_ref()).context("spec.certPath")?),
        // Cluster API reads the first key, but its guide tells people to write the second.
        None => secret_value(identity, objects, &["clientSecret", "certificate"])?,
    };
    Ok(CertificateBundle { source, pem })
}

/// Finds the first of `keys` in the identity's Secret. Returns a description of it for messages, and its value.
fn secret_value(identity: &Value, objects: &[Value], keys: &[&str]) -> Result<(String, Zeroizing<Vec<u8>>)> {
    ensure!(identity.at("spec.clientSecret").is_object(), "spec.clientSecret must be a Secret's name and namespace");
    let name = identity.required("spec.clientSecret.name")?;
    let namespace = identity.required("spec.clientSecret.namespace")?;
    let secret = only(objects, "Secret", &|metadata| metadata["name"] == name && metadata["namespace"] == namespace)?;
    let secret = secret.with_context(|| format!("it does not hold the Secret {namespace}/{name}"))?;
    for key in keys {
        let source = format!("{key} in the Secret {namespace}/{name}");
        let read = || match secret["stringData"].optional(key)? {
            Some(text) => Ok(text.as_bytes().to_vec()),
            None => from_base64(secret["data"].optional(key)?.unwrap_or_default()),
        };
        let bytes = read().with_context(|| source.clone())?;
        if !bytes.trim_ascii().is_empty() {
            return Ok((source, bytes.into()));
        }
    }
    bail!("the Secret {namespace}/{name} has no {}", keys.join(" or "))
}

/// The one object of that kind whose metadata is wanted. Two are an error, because we would have to guess.
fn only<'a>(objects: &'a [Value], kind: &str, is_wanted: &dyn Fn(&Value) -> bool) -> Result<Option<&'a Value>> {
    let mut found = objects.iter().filter(|object| object["kind"] == kind && is_wanted(&object["metadata"]));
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
