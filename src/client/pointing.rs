//! The changes that point kubelet's kubeconfig and CA files at a cluster.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::change::Change;
use super::cluster::{Cluster, apply_changes, have_one_in_common};
use super::kubeadm;
use super::kubelet::{Disk, KubeletPaths};
use super::tls_files::TlsPaths;
use crate::base::files::{PUBLIC, folder_of};
use crate::pki::{Certificate, pem};

/// A step from the CAs that kubelet has to a cluster.
pub struct Pointing<'a> {
    pub disk: &'a Disk,
    pub tls_paths: &'a TlsPaths,
    pub old_roots: &'a [Certificate],
    pub new: &'a Cluster,
}

impl Pointing<'_> {
    /// Brings the CAs up to date in the `needed` files, which are also written if they do not load, and in those of
    /// the `optional` files that hold the cluster's CA already.
    pub fn ca_files(&self, needed: &[PathBuf], optional: &[PathBuf]) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        let mut seen = Vec::new();
        for path in needed.iter().chain(optional) {
            if seen.contains(&path) {
                continue;
            }
            seen.push(path);
            if let Some(bundle) = self.new_bundle_for(path, needed.contains(path)) {
                changes.extend(Change::write(
                    path,
                    pem::encode_certificates(&bundle)?,
                    PUBLIC,
                    "with the cluster's CA",
                ));
            }
        }
        Ok(changes)
    }

    /// The CA files that a node which follows the server keeps up to date.
    pub fn followed_ca_files(&self, paths: &KubeletPaths) -> Vec<PathBuf> {
        let mut files = paths.ca_files();
        files.extend(self.ca_file_of_kubeconfig());
        files
    }

    /// `None` if kubelet's kubeconfig is up to date, or is not ours to change.
    pub fn kubeconfig(&self) -> Result<Option<Change>> {
        let Some(kubeconfig) = &self.disk.kubeconfig else { return Ok(None) };
        let is_outdated = self.disk.cluster().is_some_and(|own| own != *self.new);
        let is_kubelets = self.disk.kubeconfig_pair.is_ok() || !kubeconfig.has_other_credentials();
        if !is_outdated || !is_kubelets {
            return Ok(None);
        }
        let names_an_updated_file =
            self.ca_file_of_kubeconfig().is_some_and(|file| !self.tls_paths.is_operators_ca_file(&file));
        kubeconfig.pointed_at(self.new, self.has_new_roots() && !names_an_updated_file)
    }

    fn new_bundle_for(&self, path: &Path, is_needed: bool) -> Option<Vec<Certificate>> {
        let Ok(held) = pem::read_certificates(path) else {
            return is_needed.then(|| self.new.roots.clone());
        };
        if !self.has_new_roots() || self.tls_paths.is_operators_ca_file(path) {
            return None;
        }
        if have_one_in_common(&held, self.old_roots) || have_one_in_common(&held, &self.new.roots) {
            return Some(apply_changes(&held, self.old_roots, &self.new.roots));
        }
        // Only kubeadm's file is sure to be meant for the cluster's CA, whatever it holds.
        (is_needed && path == Path::new(kubeadm::CA)).then(|| self.new.roots.clone())
    }

    /// A file outside the kubeconfig's own folder has other users, and is left alone.
    fn ca_file_of_kubeconfig(&self) -> Option<PathBuf> {
        let kubeconfig = self.disk.kubeconfig.as_ref()?;
        kubeconfig.ca_file().filter(|file| file.starts_with(folder_of(&kubeconfig.path)))
    }

    fn has_new_roots(&self) -> bool {
        !self.new.has_exactly(self.old_roots)
    }
}
