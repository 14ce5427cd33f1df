//! The labels and metadata by which kOps, Cluster API or an operator mark an instance.

use serde_json::Value;

use crate::base::json::Fields;
use crate::identity::cloud::ClusterTags;
use crate::identity::settings::ServerSettings;

/// Both kOps and GKE put the cluster's name into this metadata entry.
const CLUSTER_NAME_KEY: &str = "cluster-name";
/// Only kOps sets this one.
const KOPS_GROUP_KEY: &str = "kops-k8s-io-instance-group-name";

pub struct Membership {
    pub cluster_tags: ClusterTags,
    cluster_name: String,
    cluster_tag: String,
}

impl Membership {
    pub fn new(ServerSettings { cluster_name, cluster_tag, .. }: &ServerSettings) -> Self {
        let members = vec![
            ("k8s-io-cluster-name".to_owned(), Some(as_label(cluster_name))),
            (format!("capg-cluster-{}", as_label(cluster_name)), Some("owned".to_owned())),
            (as_label(cluster_tag), Some(as_label(cluster_name))),
            (cluster_tag.clone(), Some(cluster_name.clone())),
        ];
        Self {
            cluster_tags: ClusterTags { members, kops_role_prefix: "k8s-io-role-", cluster_api_role_key: "capg-role" },
            cluster_name: cluster_name.clone(),
            cluster_tag: cluster_tag.clone(),
        }
    }

    /// The keys of this instance's metadata whose values could show that it is ours. `cluster-name` counts only on an
    /// instance of kOps, or the nodes of a GKE cluster that has our cluster's name would be admitted.
    pub fn keys_to_read(&self, summary: &Value) -> Vec<&str> {
        let has_key = |key: &str| summary.items("metadata.items").iter().any(|item| item["key"] == key);
        let of_kops = has_key(KOPS_GROUP_KEY).then_some(CLUSTER_NAME_KEY);
        of_kops.into_iter().chain([self.cluster_tag.as_str()]).filter(|key| has_key(key)).collect()
    }

    /// The cluster's tag, if one of the values that [`Self::keys_to_read`] chose names the cluster.
    pub fn tag_from(&self, values: &[String]) -> Option<(String, String)> {
        values.contains(&self.cluster_name).then(|| (self.cluster_tag.clone(), self.cluster_name.clone()))
    }
}

/// A label can hold neither a capital nor a dot.
fn as_label(text: &str) -> String {
    text.to_ascii_lowercase().replace('.', "-")
}
