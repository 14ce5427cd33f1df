//! Checking a machines file, and comparing it with the cluster.

use std::path::Path;

use anyhow::{Context, Result};

use super::Say;
use crate::identity::check_identity;
use crate::inventory::Machines;

/// Parses the text as the server would, and shows every bad line.
pub fn check(text: &str, path: &Path, say: Say) -> Result<Machines> {
    let mut count = 0;
    let machines = Machines::parse_reporting(text, check_identity, &mut |bad_line| {
        count += 1;
        say(&format!("{}: {bad_line}", path.display()));
    });
    machines.with_context(|| format!("{} has {count} error{}", path.display(), if count == 1 { "" } else { "s" }))
}
