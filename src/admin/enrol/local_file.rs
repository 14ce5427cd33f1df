//! A machines file on the administrator's disk, which one `enrol` at a time may edit.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::base::files;
use crate::inventory;

const BYTE_ORDER_MARK: &str = "\u{feff}";

pub struct LocalFile {
    /// Without a byte-order mark.
    pub text: String,
    /// With its links resolved, so that replacing the file leaves them as they are.
    path: PathBuf,
    /// Excel needs the mark to read a file as UTF-8.
    has_byte_order_mark: bool,
    /// Closing it releases the lock.
    locked: File,
}

impl LocalFile {
    /// Waits while another `enrol` has the file.
    pub fn lock(path: &Path) -> Result<Self> {
        let cannot_read = || format!("cannot read {}", path.display());
        let path = fs::canonicalize(path).with_context(cannot_read)?;
        let locked = open_and_lock(&path).with_context(cannot_read)?;
        let mut start = Vec::new();
        (&locked).take(BYTE_ORDER_MARK.len() as u64).read_to_end(&mut start).with_context(cannot_read)?;
        let text = inventory::read_text(&path)?;
        Ok(Self { text, path, has_byte_order_mark: start == BYTE_ORDER_MARK.as_bytes(), locked })
    }

    /// The file keeps its mode and its owner, because a server may read it under a user of its own.
    pub fn replace(self, text: &str) -> Result<()> {
        let old = self.locked.metadata()?;
        let mark = if self.has_byte_order_mark { BYTE_ORDER_MARK } else { "" };
        files::replace_as(&self.path, format!("{mark}{text}").as_bytes(), old.mode() & 0o777)?;
        let owner = |file: &Metadata| (file.uid(), file.gid());
        if owner(&fs::metadata(&self.path)?) != owner(&old) {
            let restored = chown(&self.path, Some(old.uid()), Some(old.gid()));
            if let Err(error) = restored {
                log::warn!("{} has its new lines, but has lost its owner or group: {error}", self.path.display());
            }
        }
        Ok(())
    }
}

fn open_and_lock(path: &Path) -> io::Result<File> {
    loop {
        let file = File::open(path)?;
        file.lock()?;
        // The `enrol` that had the lock may have put a new file in this one's place.
        if file.metadata()?.ino() == fs::metadata(path)?.ino() {
            return Ok(file);
        }
    }
}
