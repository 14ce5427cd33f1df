//! Points kubelet's kubeconfig and CA files at a cluster.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Disk;
use crate::base::files::{PUBLIC, folder_of};
use crate::client::change::Change;
use crate::client::cluster::{Cluster, apply_changes, have_one_in_common};
use crate::client::config::Config;
use crate::client::kubeadm;
use crate::pki::{CaPin, Certificate, pem};

/// The `needed` CA files are written if they do not load. The kubeconfig comes last, so that after a power cut the
/// next run still finds it out of date.
pub fn point_at(
    config: &Config,
    disk: &Disk,
    old: Option<&Cluster>,
    new: &Cluster,
    needed: &[PathBuf],
    with_kubeconfig: bool,
) -> Result<Vec<Change>> {
    let kubeconfig = disk.kubeconfig.as_ref().filter(|_| config.follows());
    let old_roots = old.map_or(&[][..], |old| &old.roots);
    let has_new_roots = !new.has_exactly(old_roots);
    // A file outside the kubeconfig's folder has other users, and the node's own CA files are the operator's choice.
    let beside = beside_kubeconfigs(config).into_iter().filter(|_| config.follows()).collect::<Vec<_>>();
    let named = kubeconfig.and_then(|it| it.ca_file().filter(|file| file.starts_with(folder_of(&it.path))));
    let is_the_nodes_own = |path: &Path| {
        config.api_ca.iter().chain([&config.server_ca]).any(|own| own.canonicalize().ok() == path.canonicalize().ok())
    };

    let mut changes = Vec::new();
    let paths: Vec<_> = needed.iter().chain(&beside).chain(&named).collect();
    for (_, &path) in paths.iter().enumerate().filter(|(index, path)| !paths[..*index].contains(path)) {
        let bundle = match pem::read_certificates(path) {
            Err(_) if needed.contains(path) => new.roots.clone(),
            Ok(_) if !has_new_roots || is_the_nodes_own(path) => continue,
            Ok(held) if have_one_in_common(&held, &[old_roots, &new.roots].concat()) => {
                apply_changes(&held, old_roots, &new.roots)
            }
            // Only this file is sure to be meant for the cluster's CA, whatever it holds.
            Ok(_) if needed.contains(path) && path == Path::new(kubeadm::CA) => new.roots.clone(),
            _ => continue,
        };
        changes.extend(Change::write(path, pem::encode_certificates(&bundle)?, PUBLIC, "with the cluster's CA"));
    }
    let is_outdated = with_kubeconfig && disk.cluster().is_some_and(|own| own != *new);
    if let Some(kubeconfig) =
        kubeconfig.filter(|it| is_outdated && (disk.configured.is_ok() || !it.has_other_credentials()))
    {
        let names_an_updated_file = named.is_some_and(|file| !is_the_nodes_own(&file));
        changes.extend(kubeconfig.pointed_at(new, has_new_roots && !names_an_updated_file)?);
    }
    Ok(changes)
}

pub fn pins_on_disk(config: &Config) -> Option<Vec<CaPin>> {
    let bundle = beside_kubeconfigs(config).iter().find_map(|file| pem::read_certificates(file).ok())?;
    Some(bundle.iter().map(Certificate::pin).collect())
}

/// Where kubeadm keeps the CA against which kubelet checks its own clients.
fn beside_kubeconfigs(config: &Config) -> Vec<PathBuf> {
    config.kubelet_kubeconfigs.iter().map(|place| folder_of(place).join("pki/ca.crt")).collect()
}
