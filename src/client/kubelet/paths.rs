//! Where kubelet's files are.

use std::path::PathBuf;

use crate::base::files::folder_of;

/// Where kOps and kubeadm keep kubelet's kubeconfig.
pub const USUAL_KUBECONFIGS: [&str; 2] = ["/var/lib/kubelet/kubeconfig", "/etc/kubernetes/kubelet.conf"];

pub struct KubeletPaths {
    /// The places where kubelet may keep its own kubeconfig.
    pub kubeconfigs: Vec<PathBuf>,
    /// `None` for the folder that the kubeconfig names.
    pub cert_dir: Option<PathBuf>,
    pub bootstrap_kubeconfig: PathBuf,
    /// The file from which kubelet's unit takes the node name and the flags.
    pub environment_file: Option<PathBuf>,
}

impl KubeletPaths {
    /// Where kubeadm keeps the CA against which kubelet checks its own clients.
    pub fn ca_files(&self) -> Vec<PathBuf> {
        self.kubeconfigs.iter().map(|place| folder_of(place).join("pki/ca.crt")).collect()
    }
}
