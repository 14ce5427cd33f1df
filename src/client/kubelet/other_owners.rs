//! Signs that somebody else sets this kubelet up: kubeadm or kOps on a master, or a `kubeadm join` that is running.

use std::path::Path;
use std::time::SystemTime;

use super::disk::Disk;
use super::kubeconfig::Kubeconfig;
use super::paths::KubeletPaths;
use crate::base::files::folder_of;
use crate::client::cluster::BOOTSTRAP_CONTEXT;

/// What kubeadm and kOps leave beside kubelet's kubeconfig on a master only.
const SIGNS_OF_A_MASTER: [&str; 3] =
    ["controller-manager.conf", "manifests/kube-apiserver.yaml", "manifests/kube-apiserver.manifest"];
const KUBEADMS_BOOTSTRAP_KUBECONFIG: &str = "bootstrap-kubelet.conf";

/// Why this kubelet is not ours to prepare, if it is not.
pub fn reason_to_step_aside(paths: &KubeletPaths) -> Option<String> {
    let beside_kubeconfigs = paths.kubeconfigs.iter().map(|place| folder_of(place));
    let folders: Vec<_> = beside_kubeconfigs.chain([Path::new("/etc/kubernetes")]).collect();
    let mut signs = folders.iter().flat_map(|folder| SIGNS_OF_A_MASTER.map(|sign| folder.join(sign)));
    if let Some(sign) = signs.find(|sign| sign.exists()) {
        return Some(format!("{} shows that this is a master, so kubelet gets nothing from us", sign.display()));
    }
    let is_foreign = |path: &Path| Kubeconfig::read(path).is_ok_and(|it| !it.text.contains(BOOTSTRAP_CONTEXT));
    let foreign = folders.iter().map(|folder| folder.join(KUBEADMS_BOOTSTRAP_KUBECONFIG)).find(|it| is_foreign(it))?;
    // Beside a certificate that works, such a file is left over and kubelet does not read it.
    let is_waiting = !Disk::read(paths).kubeconfig_pair.is_ok_and(|pair| pair.expires() >= SystemTime::now());
    is_waiting.then(|| {
        format!("{} is not ours, so kubelet joins with that; remove it if no `kubeadm join` runs", foreign.display())
    })
}

/// `kubeadm join`, `upgrade` and `reset` all change kubelet's files while kubelet may be running.
pub fn is_kubeadm_running() -> bool {
    let mut processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.any(|process| std::fs::read(process.path().join("comm")).is_ok_and(|name| name == b"kubeadm\n"))
}
