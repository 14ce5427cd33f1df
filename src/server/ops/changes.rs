//! Noticing that files have changed, and choosing the moment to read them.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// Files are normally read once they have stopped changing. Files that keep changing are read after this many polls, so
/// that constant writes cannot put off a reload for ever.
const MAX_LOOKS_BEFORE_READING: u8 = 3;

/// A file's device, inode, size and change time, behind any symlinks. `None` if it is missing.
type Stamp = Option<(u64, u64, u64, i64, i64)>;

pub struct FileChanges {
    pub paths: Vec<PathBuf>,
    when_read: Vec<Stamp>,
    at_last_look: Vec<Stamp>,
    looks_since_change: u8,
}

#[derive(Debug, PartialEq)]
pub enum Look {
    Unchanged,
    /// Somebody may be half way through writing them.
    Changing,
    ReadNow,
}

impl FileChanges {
    /// Call this before reading the files, so that an edit in between is noticed.
    pub fn watch(paths: Vec<PathBuf>) -> Self {
        let now = stamps(&paths);
        Self { paths, when_read: now.clone(), at_last_look: now, looks_since_change: 0 }
    }

    pub fn look(&mut self) -> Look {
        self.compare(stamps(&self.paths))
    }

    fn compare(&mut self, now: Vec<Stamp>) -> Look {
        let is_still = now == self.at_last_look;
        self.at_last_look = now;
        if self.at_last_look == self.when_read {
            return Look::Unchanged;
        }
        self.looks_since_change += 1;
        if !is_still && self.looks_since_change < MAX_LOOKS_BEFORE_READING {
            return Look::Changing;
        }
        self.when_read.clone_from(&self.at_last_look);
        self.looks_since_change = 0;
        Look::ReadNow
    }
}

fn stamps(paths: &[PathBuf]) -> Vec<Stamp> {
    let stamp = |file: std::fs::Metadata| (file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec());
    paths.iter().map(|path| path.metadata().ok().map(stamp)).collect()
}

#[cfg(test)]
mod tests {
    use super::Look::{Changing, ReadNow, Unchanged};
    use super::*;

    #[test]
    fn files_are_read_once_still_or_after_three_looks() {
        for (sizes, expected) in [
            (vec![1, 1, 1], vec![Changing, ReadNow, Unchanged]),
            (vec![1, 2, 2, 2], vec![Changing, Changing, ReadNow, Unchanged]),
            (vec![1, 2, 3, 4, 5, 6], vec![Changing, Changing, ReadNow, Changing, Changing, ReadNow]),
        ] {
            let mut changes = FileChanges::watch(Vec::new());
            let looks = sizes.iter().map(|size| changes.compare(vec![Some((0, 0, *size, 0, 0))]));
            assert_eq!(looks.collect::<Vec<_>>(), expected, "{sizes:?}");
        }
    }
}
