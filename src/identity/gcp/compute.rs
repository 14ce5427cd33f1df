//! Compute Engine's `instances.get`.

use std::io::Read;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::metadata::Metadata;
use super::token::Place;
use crate::base::json::Fields;
use crate::base::secret::Secret;
use crate::base::text::from_json;
use crate::base::time::Deadline;
use crate::identity::cloud::{Cached, Denied, PROBE_NAME, endpoint, service};
use crate::kube::Abridged;
use crate::net::{Http, Reply, encode, form};

/// This leaves out the metadata's values, which hold start-up scripts and can reach 512 KB.
const SUMMARY_FIELDS: &str = "id,status,hostname,labels,metadata/items/key,\
    networkInterfaces(networkIP,ipv6Address,accessConfigs/natIP,ipv6AccessConfigs/externalIpv6)";
const METADATA_FIELDS: &str = "id,metadata/items";
/// JSON's escapes can take six bytes for one.
const MAX_STREAM_BYTES: u64 = 4 << 20;
/// This is longer than any cluster's name, and spares us holding the start-up scripts.
const LONGEST_VALUE: usize = 254;
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// A token that Google rejects is replaced no more often than this.
const MIN_TOKEN_AGE: Duration = Duration::from_secs(10);
/// Google answers 403 to a spent quota too, so only these reasons show that the server lacks a right.
const REFUSALS: [&str; 3] = ["forbidden", "insufficientPermissions", "accessNotConfigured"];

pub struct Compute {
    http: Http,
    project: String,
    metadata: Metadata,
    access_token: Cached<Secret>,
}

/// The part of an `Instance` resource that [`METADATA_FIELDS`] asks for.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Entries {
    id: String,
    metadata: Items,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Items {
    items: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    key: String,
    value: Option<String>,
}

impl Compute {
    pub fn new(project: String, metadata: Metadata) -> Result<Self> {
        let url = endpoint("CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE", "https://compute.googleapis.com/compute/v1")?;
        Ok(Self { http: service(url)?, project, metadata, access_token: Cached::default() })
    }

    /// The instance's [`SUMMARY_FIELDS`], or `None` if there is no such instance. A spent quota lasts up to a minute,
    /// so retrying that is left to the node.
    pub fn summary(&self, place: &Place, deadline: Deadline) -> Result<Option<Value>> {
        let Some(reply) = self.get(place, SUMMARY_FIELDS, deadline).context("instances.get")? else { return Ok(None) };
        let summary = reply.value().context("instances.get")?;
        ensure!(summary.required("id").is_ok(), "instances.get: the reply has no id");
        Ok(Some(summary))
    }

    /// The values of the metadata entries with these keys, of the instance with this id.
    pub fn values(&self, place: &Place, id: &str, keys: &[&str], deadline: Deadline) -> Result<Vec<String>> {
        let reply = self.get(place, METADATA_FIELDS, deadline).context("instances.get")?;
        reply.map_or(Ok(Vec::new()), |reply| values_in(&reply.body, id, keys).context("instances.get: malformed reply"))
    }

    /// Google has no dry run for a read, so this asks for an instance that does not exist, in the server's own zone.
    pub fn check_access(&self, deadline: Deadline) -> Result<()> {
        let zone = self.metadata.zone(deadline)?;
        self.summary(&Place::new(&zone, PROBE_NAME)?, deadline).map(drop)
    }

    fn get(&self, place: &Place, fields: &str, deadline: Deadline) -> Result<Option<Reply>> {
        let (project, query) = (encode(&self.project), form(&[("fields", fields), ("prettyPrint", "false")]));
        let path = format!("/projects/{project}/zones/{}/instances/{}?{query}", place.zone(), place.name());
        let bearer = self.access_token.get(deadline, &|| self.metadata.access_token(deadline))?.bearer();
        let call = self.http.call("GET", &path).header("Authorization", bearer.expose());
        let reply = if fields == METADATA_FIELDS {
            let (mut reply, body) = call.stream(deadline, LONGEST_SILENCE)?;
            Abridged::new(Box::new(body.take(MAX_STREAM_BYTES)), LONGEST_VALUE).read_to_end(&mut reply.body)?;
            reply
        } else {
            call.send(deadline)?
        };
        if reply.is_success() { Ok(Some(reply)) } else { self.check_is_absent(&reply).map(|()| None) }
    }

    fn check_is_absent(&self, reply: &Reply) -> Result<()> {
        let complaint = reply.complaint();
        let body = reply.value().unwrap_or_default();
        let reasons = body.items("error.errors");
        let remedy = match reply.status {
            404 if complaint.contains(&format!("'projects/{}'", self.project)) => "; check --gcp-project",
            404 => return Ok(()),
            401 => {
                self.access_token.forget_if_older(MIN_TOKEN_AGE);
                if reasons.is_empty() { "" } else { "; check the master's service account" }
            }
            403 if reasons.iter().any(|error| REFUSALS.iter().any(|refusal| error["reason"] == *refusal)) => {
                "; the master needs the permission compute.instances.get, and the scope compute.readonly or cloud-platform"
            }
            _ => "",
        };
        Err(Denied::when(!remedy.is_empty(), format!("status {}: {complaint}{remedy}", reply.status)))
    }
}

fn values_in(json: &[u8], id: &str, keys: &[&str]) -> Result<Vec<String>> {
    let entries: Entries = from_json(json)?;
    // Another instance may have taken the name since the summary was read.
    let is_wanted = |entry: &Entry| entries.id == id && keys.contains(&entry.key.as_str());
    Ok(entries.metadata.items.into_iter().filter(is_wanted).filter_map(|entry| entry.value).collect())
}

/// The addresses in a summary. Alias ranges are left out, because they belong to pods.
pub fn addresses(summary: &Value) -> Vec<IpAddr> {
    let mut found = Vec::new();
    for interface in summary.items("networkInterfaces") {
        found.extend([&interface["networkIP"], &interface["ipv6Address"]]);
        for config in interface.items("accessConfigs").iter().chain(interface.items("ipv6AccessConfigs")) {
            found.extend([&config["natIP"], &config["externalIpv6"]]);
        }
    }
    found.into_iter().filter_map(|address| address.as_str()?.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_wanted_entries_are_kept_in_either_order() {
        let json = br#"{"metadata": {"items": [{"key": "script", "value": "\"}, {\"key\": \"a\""},
            {"key": "a", "value": "1"}, {"value": "2", "key": "b"}, {"value": "3", "key": "c"}]}, "id": "7"}"#;
        assert_eq!(values_in(json, "7", &["a", "b"]).unwrap(), ["1", "2"]);
        assert!(values_in(json, "8", &["a", "b"]).unwrap().is_empty());
        assert!(values_in(&json[..40], "7", &[]).is_err());
    }
}
