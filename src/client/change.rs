//! One change to kubelet's files. A real run makes it, and a dry run prints it.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use log::info;
use zeroize::Zeroizing;

use super::notes::warn_once;
use crate::base::aside::Move;
use crate::base::files;
use crate::pki::sha256_hex;

pub enum Change {
    MoveAside(Move),
    /// Gives a plain file the shape of a link, which kubelet needs to renew it.
    Relink(PathBuf),
    Remove(PathBuf),
    Write {
        path: PathBuf,
        content: Zeroizing<Vec<u8>>,
        mode: u32,
        /// The end of the log line `wrote PATH ...`, such as `with the cluster's CA`.
        purpose: String,
    },
}

impl Change {
    /// `None` for a file that is right already, as it may be on a read-only mount.
    pub fn write(path: impl AsRef<Path>, content: impl Into<Vec<u8>>, mode: u32, purpose: &str) -> Option<Self> {
        let (path, content) = (path.as_ref().to_owned(), Zeroizing::new(content.into()));
        let is_right = files::read(&path).is_ok_and(|present| present == content);
        (!is_right).then(|| Self::Write { path, content, mode, purpose: purpose.to_owned() })
    }

    pub fn make(&self) -> Result<()> {
        match self {
            Self::MoveAside(it) => it.carry_out()?,
            Self::Relink(path) => relink(path).unwrap_or_else(|error| warn_once(format!("cannot {self}: {error:#}"))),
            Self::Remove(path) => files::remove(path)?,
            Self::Write { path, content, mode, purpose } => {
                let verb = if path.exists() { "updated" } else { "wrote" };
                files::replace_as(path, content, *mode)?;
                info!("{verb} {} {purpose}", path.display());
            }
        }
        Ok(())
    }
}

/// Gives a good pair the shape that kubelet can renew. The path holds the same pair at every moment.
fn relink(current: &Path) -> Result<()> {
    let pair = files::read(current)?;
    let name = current.file_name().unwrap_or_default().to_string_lossy();
    let name = name.replace("current", &format!("restored-{:.8}", sha256_hex(&pair)));
    let target = std::path::absolute(current.with_file_name(name))?;
    files::replace(&target, &pair)?;
    files::replace_with_link(current, &target)?;
    info!("made {} a link to {}, because kubelet cannot renew a plain file", current.display(), target.display());
    Ok(())
}

impl fmt::Display for Change {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::MoveAside(it) => write!(formatter, "move aside {it}"),
            Self::Relink(path) => write!(formatter, "make {} a link, so that kubelet can renew it", path.display()),
            Self::Remove(path) => write!(formatter, "remove {}", path.display()),
            Self::Write { path, purpose, .. } => {
                write!(formatter, "{} {} {purpose}", if path.exists() { "update" } else { "write" }, path.display())
            }
        }
    }
}
