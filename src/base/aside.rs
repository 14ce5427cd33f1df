//! Moves files out of the way, into `node-authorizer-old/N/` beside them.

use std::collections::BTreeSet;
use std::fmt;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use log::warn;

use super::files::folder_of;

const FOLDER: &str = "node-authorizer-old";
const SETS_KEPT: usize = 5;

/// Files to move aside, in order. List the file that shows the fault last. After a power cut, the next run then sees
/// the same fault and moves the rest.
#[derive(Clone)]
pub struct Move {
    pub files: Vec<PathBuf>,
    pub why: String,
}

impl Move {
    pub fn carry_out(&self) -> Result<()> {
        // Each file stays in its own folder, because a rename cannot leave a mount.
        let archives: BTreeSet<_> = self.files.iter().map(|file| folder_of(file).join(FOLDER)).collect();
        let number = archives.iter().flat_map(|archive| sets_in(archive)).max().unwrap_or(0).saturating_add(1);
        let set = number.to_string();
        for file in &self.files {
            move_into(&folder_of(file).join(FOLDER).join(&set), file).with_context(|| {
                format!("cannot move {} aside, which is needed because {}", file.display(), self.why)
            })?;
        }
        let places: Vec<_> = archives.iter().map(|archive| archive.join(&set).display().to_string()).collect();
        warn!("moved aside {self}; see {}", places.join(" and "));
        archives.iter().for_each(|archive| remove_oldest_sets(archive));
        Ok(())
    }
}

impl fmt::Display for Move {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let names: Vec<_> = self.files.iter().filter_map(|file| Some(file.file_name()?.to_string_lossy())).collect();
        write!(formatter, "{}, because {}", names.join(", "), self.why)
    }
}

fn move_into(set: &Path, file: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(set)?;
    fs::rename(file, set.join(file.file_name().unwrap_or_default()))?;
    // Without this, a power cut could undo this move and keep a later one.
    [set, folder_of(set), folder_of(file)].into_iter().try_for_each(|folder| File::open(folder)?.sync_all())
}

/// Sets have numbers and not dates, because a node's clock may be wrong.
fn sets_in(archive: &Path) -> BTreeSet<u64> {
    let entries = fs::read_dir(archive).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn remove_oldest_sets(archive: &Path) {
    for number in sets_in(archive).into_iter().rev().skip(SETS_KEPT) {
        // What stays behind costs only a little space.
        let _ = fs::remove_dir_all(archive.join(number.to_string()));
    }
}
