//! Following the credentials for Kubernetes and the machines file while the server runs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use super::inventory::{Inventory, InventoryFile};
use super::ops::{Metrics, Readiness, Reloaded, WatchedFiles};
use crate::base::sync::Current;
use crate::kube::Api;

/// The credentials for Kubernetes.
pub struct KubernetesFiles {
    pub api: Current<Api>,
    kubeconfig: Option<PathBuf>,
    watched: WatchedFiles,
}

/// The machines file, if there is one.
pub struct MachinesFile(Option<(InventoryFile, WatchedFiles)>);

impl KubernetesFiles {
    pub fn read(kubeconfig: Option<&Path>, metrics: &Arc<Metrics>) -> Result<Self> {
        // The kubeconfig is read twice. The first read tells which files to watch. The second comes after the watch
        // has begun, so that no edit is missed.
        let watched = WatchedFiles::new(Reloaded::Kubernetes, Api::connect(kubeconfig)?.files, metrics);
        let mut files =
            Self { api: Current::new(Api::connect(kubeconfig)?), kubeconfig: kubeconfig.map(Path::to_owned), watched };
        files.watched.set_paths(&files.api.get().files);
        Ok(files)
    }

    pub fn reload_if_due(&mut self, is_requested: bool, readiness: &Readiness) {
        self.watched.load_if_due(is_requested, &mut || {
            self.api.set(Api::connect(self.kubeconfig.as_deref())?);
            readiness.check_again_soon();
            Ok(())
        });
        self.watched.set_paths(&self.api.get().files);
    }
}

impl MachinesFile {
    pub fn read(path: Option<&Path>, metrics: &Arc<Metrics>) -> Result<Self> {
        let Some(path) = path else {
            log::info!("there is no machines file (--machines), so nobody is enrolled or banned");
            return Ok(Self(None));
        };
        let watched = WatchedFiles::new(Reloaded::Machines, vec![path.to_owned()], metrics);
        Ok(Self(Some((InventoryFile::read(path.to_owned())?, watched))))
    }

    pub fn inventory(&self) -> Current<Inventory> {
        self.0.as_ref().map(|(file, _)| file.inventory.clone()).unwrap_or_default()
    }

    /// Returns whether the inventory has changed.
    pub fn reload_if_due(&mut self, is_requested: bool) -> bool {
        let Some((file, watched)) = &mut self.0 else { return false };
        let mut has_changed = false;
        watched.load_if_due(is_requested, &mut || file.reload().map(|changed| has_changed = changed));
        file.settle(watched.is_current()) || has_changed
    }
}
