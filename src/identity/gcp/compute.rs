//! Compute Engine's `instances.get`.

use std::io::Read;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use super::abridge::without_long_strings;
use super::endpoints;
use super::metadata::Metadata;
use super::token::NamedInstance;
use crate::base::json::items;
use crate::base::secret::Secret;
use crate::base::text::from_json;
use crate::base::time::Deadline;
use crate::identity::cloud::Cached;
use crate::net::{Call, Http, Reply, encode, form};
use crate::protocol::{Reason, Refusal};

/// Without the metadata's values, which hold start-up scripts and can reach 512 KB.
const SUMMARY: &str = "id,status,hostname,labels,metadata/items/key,\
    networkInterfaces(networkIP,ipv6Address,accessConfigs/natIP,ipv6AccessConfigs/externalIpv6)";
const METADATA: &str = "id,metadata/items";
/// JSON's escapes can take six bytes for one.
const MAX_STREAM_BYTES: u64 = 4 << 20;
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
const LEAST_TOKEN_AGE: Duration = Duration::from_secs(10);

/// Makes a call. The inner error is a reply that is no success.
type Fetch<'a> = dyn Fn(Call) -> Result<Result<Value, Reply>> + 'a;

pub struct Compute {
    http: Http,
    project: String,
    metadata: Metadata,
    access_token: Cached<Secret>,
}

/// A part of an `Instance` resource.
pub struct Resource(Value);

impl Compute {
    pub fn new(project: String, metadata: Metadata) -> Result<Self> {
        let http = Http::public(endpoints::compute()?)?;
        Ok(Self { http, project, metadata, access_token: Cached::default() })
    }

    /// A spent quota is a 403 that lasts up to a minute, so retrying that is left to the node.
    pub fn summary(&self, named: &NamedInstance, deadline: Deadline) -> Result<Resource, Refusal> {
        self.get(named, SUMMARY, deadline, &|call| {
            let reply = call.send(deadline)?;
            Ok(if reply.is_success() { Ok(reply.json()?) } else { Err(reply) })
        })
    }

    pub fn metadata_values(&self, named: &NamedInstance, deadline: Deadline) -> Result<Resource, Refusal> {
        self.get(named, METADATA, deadline, &|call| match call.stream(deadline, LONGEST_SILENCE)? {
            Ok(body) => Ok(Ok(from_json(&without_long_strings(&mut body.take(MAX_STREAM_BYTES))?)?)),
            Err(reply) => Ok(Err(reply)),
        })
    }

    fn get(&self, named: &NamedInstance, fields: &str, deadline: Deadline, fetch: &Fetch) -> Result<Resource, Refusal> {
        let NamedInstance { id, zone, name, .. } = named;
        let query = form(&[("fields", fields), ("prettyPrint", "false")]);
        let path =
            format!("/projects/{}/zones/{}/instances/{}?{query}", encode(&self.project), encode(zone), encode(name));
        let bearer = self.access_token.get(deadline, &|| self.metadata.access_token(deadline))?.bearer();
        let call = self.http.call("GET", &path).header("Authorization", bearer.expose());
        let resource = fetch(call).context("instances.get")?.map_err(|reply| self.refusal(named, &reply))?;
        match resource["id"].as_str() {
            Some(found) if found == id => Ok(Resource(resource)),
            // Names are reused, and ids are not.
            Some(_) => Err(Reason::NotInCluster.because(format!("{name} in {zone} is another instance than {id}"))),
            None => Err(anyhow!("instances.get: the reply has no id").into()),
        }
    }

    fn refusal(&self, NamedInstance { name, zone, .. }: &NamedInstance, reply: &Reply) -> Refusal {
        match reply.status {
            404 => return Reason::NotInCluster.because(format!("Compute Engine shows no {name} in {zone}")),
            401 => self.access_token.forget_if_older(LEAST_TOKEN_AGE),
            _ => {}
        }
        Reason::Unavailable.because(format!("instances.get: status {}: {}", reply.status, reply.complaint()))
    }
}

impl Resource {
    pub fn status(&self) -> &str {
        text(&self.0["status"])
    }

    /// `None` unless the instance was given one of its own.
    pub fn hostname(&self) -> Option<&str> {
        self.0["hostname"].as_str().filter(|hostname| !hostname.is_empty())
    }

    pub fn labels(&self) -> Vec<(String, String)> {
        let labels = self.0["labels"].as_object().into_iter().flatten();
        labels.map(|(key, value)| (key.clone(), text(value).to_owned())).collect()
    }

    /// The entries with these keys. In a summary, their values are empty.
    pub fn metadata(&self, keys: &[String]) -> Vec<(String, String)> {
        let wanted =
            items(&self.0["metadata"]["items"]).iter().filter(|item| keys.iter().any(|key| item["key"] == *key));
        wanted.map(|item| (text(&item["key"]).to_owned(), text(&item["value"]).to_owned())).collect()
    }

    /// Not its alias ranges, which are its pods'.
    pub fn addresses(&self) -> Vec<IpAddr> {
        let mut found = Vec::new();
        for interface in items(&self.0["networkInterfaces"]) {
            found.extend([&interface["networkIP"], &interface["ipv6Address"]]);
            found.extend(items(&interface["accessConfigs"]).iter().map(|config| &config["natIP"]));
            found.extend(items(&interface["ipv6AccessConfigs"]).iter().map(|config| &config["externalIpv6"]));
        }
        found.into_iter().filter_map(|address| text(address).parse().ok()).collect()
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
