//! The labels and metadata by which kOps, Cluster API or an operator mark an instance.

use crate::identity::ServerSettings;
use crate::identity::cloud::{Marks, Tag};

const KOPS_ROLE: &str = "k8s-io-role-";
const KOPS_MASTER_ROLES: [&str; 6] =
    ["control-plane", "master", "apiserver", "etcd", "scheduler", "kubecontrollermanager"];
const KOPS_BASTION: &str = "k8s-io-role-bastion";

pub struct Membership {
    /// The metadata entries that can name the cluster.
    pub metadata_keys: [String; 2],
    pub marks: Marks,
}

impl Membership {
    pub fn new(settings: &ServerSettings) -> Self {
        let ServerSettings { cluster_name, cluster_tag, .. } = settings;
        let metadata_keys = ["cluster-name".to_owned(), cluster_tag.clone()];
        let mut members = vec![
            Tag::with_value("k8s-io-cluster-name", as_label(cluster_name)),
            Tag::with_value(format!("capg-cluster-{}", as_label(cluster_name)), "owned"),
            Tag::with_value(as_label(cluster_tag), as_label(cluster_name)),
        ];
        members.extend(metadata_keys.iter().map(|key| Tag::with_value(key, cluster_name)));
        let mut masters = vec![Tag::with_value("capg-role", "control-plane")];
        masters.extend(KOPS_MASTER_ROLES.map(|role| Tag::with_any_value(format!("{KOPS_ROLE}{role}"))));
        Self { metadata_keys, marks: Marks { members, masters, bastions: vec![Tag::with_any_value(KOPS_BASTION)] } }
    }
}

/// A label can hold neither a capital nor a dot.
fn as_label(text: &str) -> String {
    text.to_ascii_lowercase().replace('.', "-")
}
