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
    /// The content of the file, without a byte-order mark.
    pub text: String,
    /// The path with its symbolic links resolved, so that replacing the file does not replace a link.
    path: PathBuf,
    /// Whether the file starts with a byte-order mark. The mark is written back, because Excel needs it to read the
    /// file as UTF-8.
    has_byte_order_mark: bool,
    /// The open file that holds the lock. Dropping this handle releases the lock.
    locked: File,
}

impl LocalFile {
    /// Locks and reads the file. Waits while another `enrol` holds the lock.
    pub fn lock(path: &Path) -> Result<Self> {
        let cannot_read = || format!("cannot read {}", path.display());
        let path = fs::canonicalize(path).with_context(cannot_read)?;
        let locked = open_and_lock(&path).with_context(cannot_read)?;
        let mut start = Vec::new();
        (&locked).take(BYTE_ORDER_MARK.len() as u64).read_to_end(&mut start).with_context(cannot_read)?;
        let text = inventory::read_text(&path)?;
        Ok(Self { text, path, has_byte_order_mark: start == BYTE_ORDER_MARK.as_bytes(), locked })
    }

    /// Replaces the file's content. The mode and the owner are kept, because a server may read the file as a different
    /// user.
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
        // The previous holder of the lock may have replaced the file. The lock is then on the old inode, so try again.
        if file.metadata()?.ino() == fs::metadata(path)?.ino() {
            return Ok(file);
        }
    }
}
