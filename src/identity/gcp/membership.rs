//! The labels and metadata by which kOps, Cluster API or an operator mark an instance.

use crate::identity::cloud::{Instance, Tag};
use crate::identity::{Machine, ServerSettings};
use crate::protocol::{Reason, Refusal};

const KOPS_ROLE: &str = "k8s-io-role-";
const KOPS_MASTER_ROLES: [&str; 6] =
    ["control-plane", "master", "apiserver", "etcd", "scheduler", "kubecontrollermanager"];
const KOPS_BASTION: &str = "k8s-io-role-bastion";

pub struct Membership {
    /// The metadata entries that can name the cluster.
    pub metadata_keys: [String; 2],
    members: Vec<Tag>,
    masters: Vec<Tag>,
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
        Self { metadata_keys, members, masters }
    }

    pub fn admit(&self, instance: Instance) -> Result<Machine, Refusal> {
        // kOps gives a bastion the cluster's label too.
        if instance.tags.iter().any(|(key, _)| key == KOPS_BASTION) {
            return Err(Reason::ForeignMachine.because(format!("the instance has the label {KOPS_BASTION}")));
        }
        instance.into_machine(&self.members, &self.masters)
    }
}

/// A label can hold neither a capital nor a dot.
fn as_label(text: &str) -> String {
    text.to_ascii_lowercase().replace('.', "-")
}
