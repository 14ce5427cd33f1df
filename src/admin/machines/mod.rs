//! Checking a machines file, and comparing it with the cluster.

mod fleet;
pub mod output;

use std::path::Path;

use anyhow::{Context, Result};

use self::fleet::{Cluster, Node, Row};
use super::{Kubeconfig, Say, calls};
use crate::base::failure::{Failure, OrFail};
use crate::identity::check_identity;
use crate::inventory::{self, Machines};
use crate::kube::Api;
use crate::kube::objects::{LabelledNode, NODES};
use crate::kube::records::{self, EVENTS, REFUSALS_QUERY, Refused};

/// Parses the text as the server would, and shows every bad line.
pub fn check(text: &str, path: &Path, say: Say) -> Result<Machines> {
    let mut count = 0;
    let machines = Machines::parse_reporting(text, check_identity, &mut |bad_line| {
        count += 1;
        say(&format!("{}: {bad_line}", path.display()));
    });
    machines.with_context(|| format!("{} has {count} error{}", path.display(), if count == 1 { "" } else { "s" }))
}

/// `machines` is what `check` made of `text`.
pub fn compare(machines: &Machines, text: &str, kubeconfig: &Kubeconfig) -> Result<Vec<Row>, Failure> {
    let cluster = read_cluster(&kubeconfig.connect()?.api).or_give_up()?;
    Ok(fleet::rows(machines, inventory::enrolments(text, check_identity).collect(), &cluster))
}

fn read_cluster(api: &Api) -> Result<Cluster> {
    let node = |node: &LabelledNode| {
        Ok(Node {
            name: node.metadata.name.parse()?,
            is_ready: node.status.conditions.iter().any(|it| it.kind == "Ready" && it.status == "True"),
            is_master: node.is_control_plane(),
            marks: records::marks(&node.metadata.labels, &node.metadata.annotations),
        })
    };
    let refusals = calls::list(api, &format!("{EVENTS}?{REFUSALS_QUERY}"))?.into_iter().filter_map(Refused::from_event);
    Ok(Cluster {
        nodes: calls::list(api, &format!("{NODES}?"))?.iter().map(node).collect::<Result<_>>()?,
        shut_out: calls::shut_out_list(api)?,
        refusals: refusals.filter(|refused| check_identity(&refused.machine).is_ok()).collect(),
    })
}
