//! The two things that a node reads from the API server.

use std::time::Duration;

use anyhow::{Context, anyhow};
use serde_json::Value;

use super::Node;
use super::config::KubeletConfig;
use crate::base::retry::{AttemptError, OrRetry};
use crate::client::cluster::minor_version;
use crate::net::Reply;

const KUBELET_CONFIG_PATH: &str = "/api/v1/namespaces/kube-system/configmaps/kubelet-config";
/// After this long the failure goes to the caller, who logs it and may ask again.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Where the cluster's version of kubeadm looks for the runtime's socket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SocketPlace {
    Flag,
    /// The instance file, unless the cluster has turned `NodeLocalCRISocket` off, which a node cannot see.
    Either,
    InstanceConfig,
}

pub fn kubelet_config(node: &Node) -> Result<KubeletConfig, AttemptError> {
    let read = || {
        let reply = get(node, KUBELET_CONFIG_PATH)?;
        let remedy = match reply.status {
            403 => "run `node-authorizer install` or `grant`, which lets a joining node read it",
            404 => "--kubeadm is only for clusters that kubeadm made",
            _ => {
                let map: Value = reply.success().or_try_again()?.json().or_stop()?;
                return KubeletConfig::parse(map["data"]["kubelet"].as_str().unwrap_or_default()).or_stop();
            }
        };
        Err(AttemptError::Stop(anyhow!("{}; {remedy}", reply.complaint())))
    };
    read().map_err(|error| error.context("cannot use the ConfigMap kube-system/kubelet-config"))
}

pub fn socket_place(node: &Node) -> Result<SocketPlace, AttemptError> {
    let reply = get(node, "/version").map_err(|error| error.context("cannot read the API server's version"))?;
    Ok(match minor_version(&reply).context("the API server does not tell its version").or_try_again()? {
        ..34 => SocketPlace::Flag,
        34..36 => SocketPlace::Either,
        36.. => SocketPlace::InstanceConfig,
    })
}

/// A new token gets 401 until it has reached the API server's authenticator.
fn get(node: &Node, path: &str) -> Result<Reply, AttemptError> {
    let is_worth_retrying = |reply: &Reply| reply.status == 401 || reply.is_transient();
    let api = (node.api)().or_stop()?;
    api.call("GET", path).send_retrying(node.deadline.within(CALL_TIMEOUT), &is_worth_retrying).or_try_again()
}
