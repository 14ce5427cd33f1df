//! Telling by its Lease that a kubelet has gone. Its Node says so only after 50 seconds.
//!
//! The Lease's `renewTime` is by the node's clock, which may be anything. So both times come from the API server:
//! when it stored the last renewal, and the date of its reply. Every replica then comes to the same verdict.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Deserializer};

use super::stream::each_item;
use super::{Api, Part, Rejected};
use crate::base::time::{Deadline, parse_http_date};
use crate::protocol::NodeName;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Lease {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    #[serde(rename = "managedFields", deserialize_with = "latest_time")]
    last_written: Option<SystemTime>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    lease_duration_seconds: Option<u32>,
}

/// False if there is no Lease, or the grant does not let us read it.
pub fn has_missed_two_renewals(api: &Api, name: &NodeName, deadline: Deadline) -> Result<bool> {
    let found = match api.read::<Lease>(&format!("{LEASES}/{name}"), Part::Whole, deadline) {
        Err(error) if error.is::<Rejected>() => None,
        outcome => outcome?,
    };
    let verdict =
        found.and_then(|(lease, reply)| lease.has_missed_two_renewals(parse_http_date(reply.header("Date")?)?));
    Ok(verdict.unwrap_or(false))
}

impl Lease {
    /// Kubelet renews it after each quarter of its duration.
    fn has_missed_two_renewals(&self, now: SystemTime) -> Option<bool> {
        let silence = now.duration_since(self.metadata.last_written?).ok()?;
        Some(silence > Duration::from_secs(self.spec.lease_duration_seconds?.into()) / 2)
    }
}

fn latest_time<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SystemTime>, D::Error> {
    #[derive(Deserialize)]
    struct Manager {
        time: Option<String>,
    }

    let mut latest = None;
    each_item(from, &mut |Manager { time }| {
        latest = latest.max(time.and_then(|time| humantime::parse_rfc3339(&time).ok()));
    })?;
    Ok(latest)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_api_servers_times_count() {
        let managers = json!([{"time": "2027-01-02T09:00:10Z"}, {"time": "2027-01-02T08:00:00Z"}]);
        for (managers, duration, now, expected) in [
            (&managers, 40, "09:00:30", Some(false)),
            (&managers, 40, "09:00:31", Some(true)),
            (&managers, 120, "09:01:10", Some(false)),
            (&managers, 40, "09:00:09", None),
            (&json!([]), 40, "10:00:00", None),
        ] {
            let spec = json!({"leaseDurationSeconds": duration, "renewTime": "2001-01-01T00:00:00.000000Z"});
            let lease: Lease =
                serde_json::from_value(json!({"metadata": {"managedFields": managers}, "spec": spec})).unwrap();
            let now = parse_http_date(&format!("Sat, 02 Jan 2027 {now} GMT")).unwrap();
            assert_eq!(lease.has_missed_two_renewals(now), expected, "{now:?}");
        }
    }
}
