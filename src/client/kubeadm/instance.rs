//! `instance-config.yaml`, which kubeadm lays over the cluster's configuration. Kubelet never reads it.

use anyhow::Result;
use serde::Deserialize;

use super::socket::CriSocket;
use crate::base::text::{documents, from_value};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct InstanceConfig {
    container_runtime_endpoint: String,
}

pub fn text(socket: &CriSocket) -> String {
    format!("containerRuntimeEndpoint: \"{socket}\"\n")
}

pub fn parse(text: &str) -> Result<CriSocket> {
    let config: InstanceConfig = from_value(documents(text)?.pop().unwrap_or_default())?;
    config.container_runtime_endpoint.parse()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_whole_file_is_read_back() {
        let whole = text(&CriSocket::containerd());
        assert_eq!(parse(&whole).unwrap(), CriSocket::containerd());
        for length in 0..whole.trim_end().len() {
            assert!(parse(&whole[..length]).is_err(), "{length}");
        }
    }
}
