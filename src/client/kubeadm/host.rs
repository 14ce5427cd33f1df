//! What kubeadm's preflight checks of a worker's kernel.

use std::fs::read_to_string;
use std::path::Path;

use super::disk::KubeadmFiles;

/// From this minor version of Kubernetes 1, `failCgroupV1` is on by default.
const FIRST_TO_REFUSE_CGROUP_V1: u32 = 35;

/// These are only warnings, because kubelet's flags may allow them, and the network's plugin may turn forwarding on.
pub fn host_warnings(minor_version: Option<u32>) -> Vec<&'static str> {
    let config = KubeadmFiles::read().config.ok();
    let fails_on = |key, default| config.as_ref().and_then(|config| config.switch(key)).unwrap_or(default);
    let has_swap = read_to_string("/proc/swaps").is_ok_and(|table| table.lines().count() > 1);
    let has_cgroup_v1 = Path::new("/sys/fs/cgroup/memory/tasks").exists();
    let checks = [
        (
            has_swap && fails_on("failSwapOn", true),
            "swap is on, so kubelet will exit unless its configuration has failSwapOn: false; run `swapoff -a`",
        ),
        (
            has_cgroup_v1 && fails_on("failCgroupV1", minor_version.is_none_or(|it| it >= FIRST_TO_REFUSE_CGROUP_V1)),
            "this host has cgroup v1, so kubelet will exit unless its configuration has failCgroupV1: false",
        ),
        (
            read_to_string("/proc/sys/net/ipv4/ip_forward").is_ok_and(|value| value.trim() == "0"),
            "IP forwarding is off, so pods may reach nothing; set the sysctl net.ipv4.ip_forward to 1",
        ),
    ];
    checks.into_iter().filter_map(|(applies, warning)| applies.then_some(warning)).collect()
}
