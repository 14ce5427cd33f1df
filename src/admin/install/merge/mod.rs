//! Merging the folder's version of something with the cluster's. Nothing here does I/O.
//!
//! Both are compared with the *base*, which is what the folder and the cluster last had in common. A change that only
//! one side has made is taken. Two different changes to one name, identity or setting are a conflict.

mod layout;
pub mod machines;
mod remarks;
pub mod settings;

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
