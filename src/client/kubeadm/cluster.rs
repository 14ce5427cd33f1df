//! The two things that a node reads from the API server.

use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::Deserialize;

use super::config::KubeletConfig;
use crate::base::retry::{AttemptError, OrRetry};
use crate::base::time::Deadline;
use crate::kube::Api;
use crate::net::Reply;

const KUBELET_CONFIG_PATH: &str = "/api/v1/namespaces/kube-system/configmaps/kubelet-config";
/// From this minor version of Kubernetes 1, kubeadm keeps the runtime's socket in `instance-config.yaml`.
const FIRST_WITH_INSTANCE_CONFIG: u32 = 34;
/// After this long the failure goes to the caller, who logs it and may ask again.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Where the cluster's version of kubeadm keeps the runtime's socket. `kubeadm upgrade node` moves it
/// from the one to the other when the time comes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SocketPlace {
    Flag,
    InstanceConfig,
}

#[derive(Deserialize)]
struct Version {
    /// Some distributions write `34+`.
    minor: String,
}

#[derive(Deserialize)]
struct ConfigMap {
    data: ConfigMapData,
}

#[derive(Deserialize)]
struct ConfigMapData {
    kubelet: String,
}

pub fn kubelet_config(api: &Api, deadline: Deadline) -> Result<KubeletConfig, AttemptError> {
    let read = || {
        let reply = get(api, KUBELET_CONFIG_PATH, deadline)?;
        let remedy = match reply.status {
            403 => "run `node-authorizer install` or `grant` of this version, which lets a joining node read it",
            404 => "--kubeadm is only for clusters that kubeadm made",
            _ => {
                let map: ConfigMap = reply.success().or_try_again()?.json().or_stop()?;
                return KubeletConfig::parse(&map.data.kubelet).or_stop();
            }
        };
        Err(AttemptError::Stop(anyhow!("{}; {remedy}", reply.complaint())))
    };
    read().map_err(|error| error.context("cannot use the ConfigMap kube-system/kubelet-config"))
}

pub fn socket_place(api: &Api, deadline: Deadline) -> Result<SocketPlace, AttemptError> {
    let read = || get(api, "/version", deadline)?.success().and_then(|reply| place_in(&reply.json()?)).or_try_again();
    read().map_err(|error| error.context("cannot read the API server's version"))
}

fn place_in(version: &Version) -> anyhow::Result<SocketPlace> {
    let minor: u32 = version.minor.trim_end_matches('+').parse().context("its minor version is no number")?;
    Ok(if minor < FIRST_WITH_INSTANCE_CONFIG { SocketPlace::Flag } else { SocketPlace::InstanceConfig })
}

/// A new token gets 401 until it has reached the API server's authenticator.
fn get(api: &Api, path: &str, deadline: Deadline) -> Result<Reply, AttemptError> {
    let is_worth_retrying = |reply: &Reply| reply.status == 401 || reply.is_transient();
    api.call("GET", path).send_retrying(deadline.within(CALL_TIMEOUT), &is_worth_retrying).or_try_again()
}

#[cfg(test)]
mod tests {
    use super::SocketPlace::{Flag, InstanceConfig};
    use super::*;

    #[test]
    fn the_socket_moves_in_1_34() {
        for (minor, place) in [("30", Some(Flag)), ("33+", Some(Flag)), ("34", Some(InstanceConfig)), ("", None)] {
            assert_eq!(place_in(&Version { minor: minor.to_owned() }).ok(), place, "{minor}");
        }
    }
}
