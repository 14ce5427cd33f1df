//! What the client remembers of its last join, in `joined.json`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use log::warn;
use serde::{Deserialize, Serialize};

use super::assignment::Assignment;
use crate::base::files;
use crate::base::text::from_json;
use crate::protocol::Identity;

pub struct Record {
    /// `None` until the source has answered once.
    pub machine: Option<Identity>,
    pub assignment: Assignment,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    machine: Option<String>,
    name: String,
    taints: Vec<String>,
    provider_id: Option<String>,
}

impl Record {
    /// A damaged record counts as none, because a node works without one.
    pub fn read(state_dir: &Path) -> Option<Self> {
        let path = path_in(state_dir);
        let record =
            files::read(&path).and_then(|bytes| Self::parse(&bytes).with_context(|| path.display().to_string()));
        if let Err(error) = &record
            && !files::is_missing(error)
        {
            warn!("ignoring the record of the last join: {error:#}");
        }
        record.ok()
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        let Stored { machine, name, taints, provider_id } = from_json(bytes)?;
        let machine = machine.map(|machine| machine.parse()).transpose()?;
        Ok(Self { machine, assignment: Assignment::new(&name, taints, provider_id)? })
    }

    /// A failure is only a warning, because kubelet does not need the record.
    pub fn save(&self, state_dir: &Path) {
        let stored = Stored {
            machine: self.machine.as_ref().map(Identity::to_string),
            name: self.assignment.name.to_string(),
            taints: self.assignment.taints().to_vec(),
            provider_id: self.assignment.provider_id().map(str::to_owned),
        };
        let write = || files::update(&path_in(state_dir), &serde_json::to_vec(&stored)?, files::PRIVATE);
        if let Err(error) = write() {
            warn!(
                "{error:#}; without it a clone of this disk goes unnoticed, and taints are forgotten; check --state-dir"
            );
        }
    }

    pub fn forget(state_dir: &Path) -> Result<()> {
        files::remove(&path_in(state_dir))
    }
}

fn path_in(state_dir: &Path) -> PathBuf {
    state_dir.join("joined.json")
}
