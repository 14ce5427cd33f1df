//! Kubelet's `--cert-dir`.
//!
//! Kubelet keeps a client pair and a serving pair there. Each is a dated file that holds the certificate and
//! the key, behind the symbolic link `KIND-current.pem`. While it renews, `KIND-updated.pem` is the next link.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::anyhow;

use super::pair::Pair;
use crate::base::aside::Move;
use crate::base::files;
use crate::pki::{Certificate, pem};

pub const CLIENT: &str = "kubelet-client";
pub const SERVING: &str = "kubelet-server";
/// What kubelet serves with if it does not ask the cluster for a certificate.
const SELF_SIGNED: [&str; 2] = ["kubelet.crt", "kubelet.key"];

/// A reading of the folder. Damaged files count as absent, since they are about to be moved.
pub struct CertDir {
    folder: PathBuf,
    pub client: Option<Pair>,
    pub serving: Option<Pair>,
    /// The node name in the certificate that kubelet signed itself.
    pub self_signed_for: Option<String>,
    pub damaged: Vec<Move>,
    /// Good pairs that stand where a link belongs, as after a restore. Kubelet could not renew them.
    pub unlinked: Vec<PathBuf>,
}

impl CertDir {
    pub fn read(folder: PathBuf) -> Self {
        let (damaged, unlinked) = (Vec::new(), Vec::new());
        let mut reading = Self { folder, client: None, serving: None, self_signed_for: None, damaged, unlinked };
        reading.client = reading.pair(CLIENT);
        reading.serving = reading.pair(SERVING);
        reading.self_signed_for = reading.self_signed();
        reading
    }

    /// Every file of one kind of pair, with the links last.
    pub fn files_of(&self, kind: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let of_this_kind = entries.filter(|entry| is_of_kind(&entry.file_name().to_string_lossy(), kind));
        let mut found: Vec<_> = of_this_kind.map(|entry| entry.path()).collect();
        found.sort_by_key(|path| path.is_symlink());
        found
    }

    pub fn self_signed_files(&self) -> Vec<PathBuf> {
        SELF_SIGNED.map(|name| self.folder.join(name)).into_iter().filter(|path| exists(path)).collect()
    }

    /// The pair that kubelet would load, in kubelet's order of preference.
    fn pair(&mut self, kind: &str) -> Option<Pair> {
        let path = |ending| self.folder.join(format!("{kind}{ending}"));
        let [current, updated, certificate, key] = ["-current.pem", "-updated.pem", ".crt", ".key"].map(path);

        let from_current = self.linked_pair(&current);
        if from_current.is_some() && !current.is_symlink() {
            self.unlinked.push(current);
        }
        let from_updated = if exists(&updated) && !updated.is_symlink() {
            self.note_damage(vec![updated], &anyhow!("kubelet takes only a symbolic link under that name"));
            None
        } else {
            self.linked_pair(&updated)
        };
        let linked = from_current.or(from_updated);
        if linked.is_none() && certificate.exists() && key.exists() {
            return self.split_pair(&certificate, &key);
        }
        linked
    }

    fn linked_pair(&mut self, link: &Path) -> Option<Pair> {
        let pair = exists(link).then(|| Pair::read(link, link))?;
        if let Err(error) = &pair {
            let target = fs::read_link(link).ok().map(|target| self.folder.join(target));
            let target = target.filter(|target| files::folder_of(target) == self.folder && exists(target));
            self.note_damage(target.into_iter().chain([link.to_owned()]).collect(), error);
        }
        pair.ok()
    }

    fn split_pair(&mut self, certificate: &Path, key: &Path) -> Option<Pair> {
        let present = [certificate, key].into_iter().filter(|path| exists(path)).map(Path::to_owned);
        Pair::read(certificate, key).inspect_err(|error| self.note_damage(present.collect(), error)).ok()
    }

    /// Kubelet exits if it finds only one of the two files.
    fn self_signed(&mut self) -> Option<String> {
        let [certificate, key] = SELF_SIGNED.map(|name| self.folder.join(name));
        let certificates = pem::read_certificates(&certificate).unwrap_or_default();
        // Kubelet's own has the common name NODE@TIME. An operator's may have its key in another folder.
        let common_name = certificates.first().and_then(Certificate::common_name);
        let name = common_name.and_then(|name| Some(name.split_once('@')?.0.to_owned()));
        let is_an_operators = !certificates.is_empty() && name.is_none();
        if !exists(&key) && (is_an_operators || !exists(&certificate)) {
            return None;
        }
        // A pair that does not load is noted as damaged.
        self.split_pair(&certificate, &key)?;
        name
    }

    fn note_damage(&mut self, mut files: Vec<PathBuf>, error: &anyhow::Error) {
        if files::is_read_error(error) {
            return;
        }
        // Both links can point to one file.
        files.retain(|file| !self.damaged.iter().any(|earlier| earlier.files.contains(file)));
        self.damaged.push(Move { files, why: format!("kubelet cannot use that: {error:#}") });
    }
}

/// Whether kubelet gives a file this name, or we do when we restore a link. An operator's `kubelet-client-ca.pem` is not one.
fn is_of_kind(name: &str, kind: &str) -> bool {
    let Some(ending) = name.strip_prefix(kind) else { return false };
    let is_dated = ending.strip_prefix('-').is_some_and(|date| date.starts_with(|it: char| it.is_ascii_digit()));
    is_dated
        || ending.starts_with("-restored-")
        || ["-current.pem", "-updated.pem", ".crt", ".key", ".key.tmp"].contains(&ending)
}

/// Unlike [`Path::exists`], this is true of a link that points nowhere.
fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}
