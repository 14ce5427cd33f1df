//! What kubelet and the client need of the host.

use std::fs::read_to_string;
use std::path::Path;

use anyhow::{Result, ensure};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC, statfs};

use crate::client::kubeadm::kubelet_switch;

/// From this minor version of Kubernetes 1, `failCgroupV1` is on by default.
const FIRST_TO_REFUSE_CGROUP_V1: u32 = 35;

/// Kubelet exits without the memory controller. A host that shows us no cgroups at all is not judged.
pub fn check_memory_cgroup() -> Result<()> {
    let is_missing = match read_to_string("/sys/fs/cgroup/cgroup.controllers") {
        Ok(controllers) => !controllers.split_whitespace().any(|controller| controller == "memory"),
        Err(_) => has_v1_controller("cpu") && !has_v1_controller("memory"),
    };
    ensure!(
        !is_missing,
        "the kernel has no memory cgroup, so kubelet will exit; put `cgroup_enable=memory` on the kernel's command \
         line (on a Raspberry Pi, in /boot/firmware/cmdline.txt), and reboot"
    );
    Ok(())
}

/// These are only warnings, because kubelet's flags may allow them, and the network's plugin may turn forwarding on.
pub fn warnings(minor_version: Option<u32>) -> Vec<&'static str> {
    let mut warnings = Vec::new();
    let has_swap = read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1);
    if has_swap && kubelet_switch("failSwapOn").unwrap_or(true) {
        warnings
            .push("swap is on, so kubelet will exit unless its configuration has failSwapOn: false; run `swapoff -a`");
    }
    let refuses_v1_by_default = minor_version.is_none_or(|version| version >= FIRST_TO_REFUSE_CGROUP_V1);
    if has_v1_controller("memory") && kubelet_switch("failCgroupV1").unwrap_or(refuses_v1_by_default) {
        warnings.push("this host has cgroup v1, so kubelet will exit unless its configuration has failCgroupV1: false");
    }
    if read_to_string("/proc/sys/net/ipv4/ip_forward").is_ok_and(|value| value.trim() == "0") {
        warnings.push("IP forwarding is off, so pods may reach nothing; set the sysctl net.ipv4.ip_forward to 1");
    }
    warnings
}

/// A machine whose state folder is lost at a reboot forgets its hardware and, with the `key` source, its key.
pub fn warning_on_state_folder(folder: &Path) -> Option<String> {
    let folder = std::path::absolute(folder).ok()?;
    // The folder itself is made only by the first real run.
    let file_system = folder.ancestors().find_map(|place| statfs(place).ok())?;
    let fate = match file_system.filesystem_type() {
        TMPFS_MAGIC => "is in memory, and will not survive a reboot",
        OVERLAYFS_SUPER_MAGIC => "is on an overlay, which on most systems does not survive a reboot",
        _ => return None,
    };
    Some(format!(
        "{} {fate}; a machine that loses its key must be enrolled again, so have the system keep that folder, or give \
         --state-dir one that it keeps",
        folder.display()
    ))
}

fn has_v1_controller(name: &str) -> bool {
    Path::new("/sys/fs/cgroup").join(name).join("tasks").exists()
}
