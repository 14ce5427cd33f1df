//! Reloading the server's credentials for Kubernetes when their files change.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use super::ops::{Metrics, Readiness, Reloaded, WatchedFiles};
use crate::base::sync::Current;
use crate::kube::Api;

/// The credentials for Kubernetes.
pub struct KubernetesFiles {
    pub api: Current<Api>,
    kubeconfig: Option<PathBuf>,
    watched: WatchedFiles,
}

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
