//! A change by the folder and a change by the cluster that cannot both be kept.

use std::fmt;

/// What the two sides have made of one name, identity or setting. An empty text means that the side has removed it.
#[derive(Debug, PartialEq)]
pub struct Conflict {
    pub folder: String,
    pub cluster: String,
}

impl fmt::Display for Conflict {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [folder, cluster] = [&self.folder, &self.cluster].map(|version| match version.as_str() {
            "" => "has removed it".to_owned(),
            _ => format!("has `{version}`"),
        });
        if self.folder.is_empty() {
            write!(formatter, "the cluster {cluster}, and the folder {folder}")
        } else {
            write!(formatter, "the folder {folder}, and the cluster {cluster}")
        }
    }
}
