//! Bounded reads and atomic writes.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use zeroize::Zeroizing;

/// The limit for certificates, keys, kubeconfigs and other configuration.
const MAX_CONFIG_BYTES: u64 = 4 << 20;

pub const PRIVATE: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

pub fn read(path: &Path) -> Result<Zeroizing<Vec<u8>>> {
    read_at_most(path, MAX_CONFIG_BYTES).map(Zeroizing::new)
}

pub fn read_text(path: &Path) -> Result<Zeroizing<String>> {
    read_text_at_most(path, MAX_CONFIG_BYTES).map(Zeroizing::new)
}

pub fn read_text_at_most(path: &Path, limit: u64) -> Result<String> {
    String::from_utf8(read_at_most(path, limit)?)
        .map_err(|_| anyhow!("{} is not UTF-8 text; save it as UTF-8", path.display()))
}

/// The content without a byte-order mark. An empty file is an error.
fn read_at_most(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| {
            bytes.reserve(file.metadata()?.len().min(limit) as usize + 1);
            file.take(limit + 1).read_to_end(&mut bytes)
        })
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= limit, "{} is over the limit of {} MiB", path.display(), limit >> 20);
    if bytes.starts_with("\u{feff}".as_bytes()) {
        bytes.drain(..3);
    }
    ensure!(!bytes.trim_ascii().is_empty(), "{} is empty", path.display());
    Ok(bytes)
}

/// Whether the error comes from a file that does not exist, which may yet appear.
pub fn is_missing(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::NotFound)
}

/// Whether the error comes from a file that we may not read, or that the disk fails to read. Its content may be
/// intact, so it is no reason to replace the file.
pub fn is_read_error(error: &anyhow::Error) -> bool {
    use io::ErrorKind::{IsADirectory, NotADirectory, NotFound};
    let cause = error.downcast_ref::<io::Error>();
    cause.is_some_and(|cause| !matches!(cause.kind(), IsADirectory | NotADirectory | NotFound))
}

/// A file that was missing a moment ago may be caught half written, so it gets this long to become valid.
pub const TIME_TO_BE_WRITTEN: Duration = Duration::from_secs(2);

/// Puts `content` at `path` in one step, for the owner alone. A crash or a failure leaves the old file whole.
pub fn replace(path: &Path, content: &[u8]) -> Result<()> {
    replace_as(path, content, PRIVATE)
}

/// Like [`replace`], with this mode whatever the umask is.
pub fn replace_as(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    publish(path, &|sibling| write_new(sibling, content, mode).and_then(|()| fs::rename(sibling, path)))
}

/// Like [`replace_as`], but leaves a file that has this content already. Says whether it wrote.
pub fn update(path: &Path, content: &[u8], mode: u32) -> Result<bool> {
    if read(path).is_ok_and(|present| *present == content) {
        return Ok(false);
    }
    replace_as(path, content, mode).map(|()| true)
}

/// Like [`replace_as`], but fails if `path` exists.
pub fn create(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    publish(path, &|sibling| {
        write_new(sibling, content, mode)?;
        fs::hard_link(sibling, path)?;
        fs::remove_file(sibling)
    })
}

/// Makes `path` a symbolic link to `target`, in one step.
pub fn replace_with_link(path: &Path, target: &Path) -> Result<()> {
    publish(path, &|sibling| symlink(target, sibling).and_then(|()| fs::rename(sibling, path)))
}

/// A file that is not there is no error.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// The folder that holds `path`, also if that is a bare name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."))
}

/// Lends `write_and_rename` a temporary name beside `path`, and then syncs the folder.
fn publish(path: &Path, write_and_rename: &dyn Fn(&Path) -> io::Result<()>) -> Result<()> {
    let name = path.file_name().with_context(|| format!("{} does not name a file", path.display()))?;
    let folder = folder_of(path);
    // The name is always the same, so that killed runs do not pile up files that hold tokens.
    let sibling = folder.join(format!(".{}.new", name.display()));
    let write = || {
        DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
        let folder = File::open(folder)?;
        folder.lock()?;
        let _ = fs::remove_file(&sibling);
        let written = write_and_rename(&sibling);
        if written.is_err() {
            let _ = fs::remove_file(&sibling);
        }
        written.and_then(|()| folder.sync_all())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn write_new(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    file.write_all(content)?;
    file.sync_all()
}
