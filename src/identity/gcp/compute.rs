//! Compute Engine's `instances.get`.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;

use super::endpoints;
use super::entries::Entries;
use super::metadata::Metadata;
use super::token::Place;
use crate::base::secret::Secret;
use crate::base::time::Deadline;
use crate::identity::cloud::{Cached, Denied, PROBE_NAME, service};
use crate::net::{Call, Http, Reply, encode, form};

/// This leaves out the metadata's values, which hold start-up scripts and can reach 512 KB.
const SUMMARY_FIELDS: &str = "id,status,hostname,labels,metadata/items/key,\
    networkInterfaces(networkIP,ipv6Address,accessConfigs/natIP,ipv6AccessConfigs/externalIpv6)";
const METADATA_FIELDS: &str = "id,metadata/items";
/// JSON's escapes can take six bytes for one.
const MAX_STREAM_BYTES: u64 = 4 << 20;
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

/// The part of an `Instance` resource that [`SUMMARY_FIELDS`] asks for.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Summary {
    pub id: String,
    pub status: String,
    /// Empty unless the instance was given a host name of its own.
    pub hostname: String,
    pub labels: Option<BTreeMap<String, String>>,
    metadata: MetadataKeys,
    network_interfaces: Vec<Interface>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MetadataKeys {
    items: Vec<MetadataKey>,
}

#[derive(Deserialize)]
struct MetadataKey {
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Interface {
    #[serde(rename = "networkIP")]
    network_ip: String,
    ipv6_address: String,
    access_configs: Vec<AccessConfig>,
    ipv6_access_configs: Vec<AccessConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AccessConfig {
    #[serde(rename = "natIP")]
    nat_ip: String,
    external_ipv6: String,
}

#[derive(Deserialize)]
struct ErrorReply {
    error: Errors,
}

#[derive(Deserialize)]
struct Errors {
    errors: Vec<ErrorReason>,
}

#[derive(Deserialize)]
struct ErrorReason {
    reason: String,
}

impl Compute {
    pub fn new(project: String, metadata: Metadata) -> Result<Self> {
        Ok(Self { http: service(endpoints::compute()?)?, project, metadata, access_token: Cached::default() })
    }

    /// `None` if there is no such instance. A spent quota lasts up to a minute, so retrying that is left to the node.
    pub fn summary(&self, place: &Place, deadline: Deadline) -> Result<Option<Summary>> {
        self.get(place, SUMMARY_FIELDS, deadline, |call| {
            let reply = call.send(deadline)?;
            if !reply.is_success() {
                return Ok(Err(reply));
            }
            Some(reply.json::<Summary>()?)
                .filter(|summary| !summary.id.is_empty())
                .map(Ok)
                .context("the reply has no id")
        })
    }

    /// The metadata entries with these keys, of the instance with this id.
    pub fn entries(&self, place: &Place, id: &str, keys: &[&str], deadline: Deadline) -> Result<Vec<(String, String)>> {
        let entries =
            self.get(place, METADATA_FIELDS, deadline, |call| match call.stream(deadline, LONGEST_SILENCE)? {
                (reply, body) if reply.is_success() => Entries::read(&mut body.take(MAX_STREAM_BYTES), keys).map(Ok),
                (reply, _) => Ok(Err(reply)),
            })?;
        // Another instance may have taken the name since the summary was read.
        Ok(entries.filter(|entries| entries.id.as_deref() == Some(id)).map(|entries| entries.found).unwrap_or_default())
    }

    /// Google has no dry run for a read, so this asks for an instance that does not exist, in the server's own zone.
    pub fn check_access(&self, deadline: Deadline) -> Result<()> {
        let zone = self.metadata.zone(deadline)?;
        self.summary(&Place::new(&zone, PROBE_NAME)?, deadline).map(drop)
    }

    /// `fetch` makes the call. Its inner error is a reply whose status is no success.
    fn get<T>(
        &self,
        place: &Place,
        fields: &str,
        deadline: Deadline,
        fetch: impl Fn(Call) -> Result<Result<T, Reply>>,
    ) -> Result<Option<T>> {
        let (project, query) = (encode(&self.project), form(&[("fields", fields), ("prettyPrint", "false")]));
        let path = format!("/projects/{project}/zones/{}/instances/{}?{query}", place.zone(), place.name());
        let bearer = self.access_token.get(deadline, &|| self.metadata.access_token(deadline))?.bearer();
        match fetch(self.http.call("GET", &path).header("Authorization", bearer.expose())).context("instances.get")? {
            Ok(resource) => Ok(Some(resource)),
            Err(reply) => self.check_is_absent(&reply).map(|()| None).context("instances.get"),
        }
    }

    fn check_is_absent(&self, reply: &Reply) -> Result<()> {
        let complaint = reply.complaint();
        let reasons = reply.json::<ErrorReply>().map(|reply| reply.error.errors).unwrap_or_default();
        let remedy = match reply.status {
            404 if complaint.contains(&format!("'projects/{}'", self.project)) => "; check --gcp-project",
            404 => return Ok(()),
            401 => {
                self.access_token.forget_if_older(MIN_TOKEN_AGE);
                if reasons.is_empty() { "" } else { "; check the master's service account" }
            }
            403 if reasons.iter().any(|error| REFUSALS.contains(&error.reason.as_str())) => {
                "; the master needs the permission compute.instances.get, and the scope compute.readonly or cloud-platform"
            }
            _ => "",
        };
        Err(Denied::when(!remedy.is_empty(), format!("status {}: {complaint}{remedy}", reply.status)))
    }
}

impl Summary {
    pub fn has_metadata_key(&self, key: &str) -> bool {
        self.metadata.items.iter().any(|item| item.key == key)
    }

    /// Alias ranges are left out, because they belong to pods.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let mut found = Vec::new();
        for interface in &self.network_interfaces {
            found.extend([&interface.network_ip, &interface.ipv6_address]);
            for config in interface.access_configs.iter().chain(&interface.ipv6_access_configs) {
                found.extend([&config.nat_ip, &config.external_ipv6]);
            }
        }
        found.into_iter().filter_map(|address| address.parse().ok()).collect()
    }
}
