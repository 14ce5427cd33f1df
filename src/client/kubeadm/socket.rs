//! The address of the container runtime.

use std::fmt;
use std::os::unix::net::UnixStream;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};

use super::cri;
use crate::base::retry::AttemptError;
use crate::base::text::excerpt;
use crate::protocol::MAX_CRI_SOCKET_BYTES;

const SCHEME: &str = "unix://";
/// Where kubeadm looks for a runtime, in its spelling.
const USUAL: [&str; 3] = [CONTAINERD, "unix:///var/run/crio/crio.sock", "unix:///var/run/cri-dockerd.sock"];
const CONTAINERD: &str = "unix:///var/run/containerd/containerd.sock";

/// A `unix://` URL that needs no quoting in YAML, an environment file or an HTTP header.
#[derive(Clone, Debug, PartialEq)]
pub struct CriSocket(String);

impl CriSocket {
    /// Like kubeadm, it takes the only usual socket that answers. With none, the runtime may be starting.
    pub fn detect() -> Result<Self, AttemptError> {
        const REMEDY: &str = "name its socket in --cri-socket (CRI_SOCKET)";
        let found: Vec<_> = USUAL.into_iter().filter(|url| Self((*url).into()).check_answers().is_ok()).collect();
        match found[..] {
            [only] => Ok(Self(only.into())),
            [] => Err(AttemptError::TryAgain(anyhow!(
                "no container runtime is at {}; start it, or {REMEDY}",
                USUAL.join(", ")
            ))),
            _ => Err(AttemptError::Stop(anyhow!("runtimes are at {}; choose one, and {REMEDY}", found.join(" and ")))),
        }
    }

    pub fn check_answers(&self) -> Result<()> {
        self.connect().map(drop)
    }

    /// A runtime can answer and still be of no use to kubelet, which then exits.
    pub fn check_serves_cri(&self) -> Result<()> {
        cri::check_version_call(self.connect()?).map_err(|error| {
            anyhow!(
                "the runtime at {self} does not serve Kubernetes' CRI, so kubelet would exit: {error:#}; for \
                 containerd, take \"cri\" out of disabled_plugins in /etc/containerd/config.toml, and restart it"
            )
        })
    }

    fn connect(&self) -> Result<UnixStream> {
        let connected = UnixStream::connect(self.0.trim_start_matches(SCHEME));
        connected.with_context(|| format!("no container runtime is at {self}; start it, or correct --cri-socket"))
    }

    pub fn is_kubelets_default(&self) -> bool {
        self.0 == CONTAINERD
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for CriSocket {
    type Err = anyhow::Error;

    /// Like kubeadm, it also takes a bare path.
    fn from_str(text: &str) -> Result<Self> {
        let path = text.trim().strip_prefix(SCHEME).unwrap_or(text.trim());
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte);
        ensure!(
            path.starts_with('/') && !path.ends_with('/') && path.bytes().all(is_plain),
            "{:?} is not a socket such as {CONTAINERD}; its path must be absolute, of letters, digits and / . _ -",
            excerpt(text)
        );
        let url = format!("{SCHEME}{path}");
        ensure!(url.len() <= MAX_CRI_SOCKET_BYTES, "the socket's URL is over {MAX_CRI_SOCKET_BYTES} bytes long");
        Ok(Self(url))
    }
}

impl fmt::Display for CriSocket {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_and_its_url_are_the_same_socket() {
        for text in ["/run/crio/crio.sock", "unix:///run/crio/crio.sock", " /run/crio/crio.sock\r"] {
            let socket: CriSocket = text.parse().unwrap();
            assert_eq!(socket.as_str(), "unix:///run/crio/crio.sock");
        }
    }

    #[test]
    fn what_a_file_or_a_header_would_interpret_is_refused() {
        let long = format!("/{}", "a".repeat(MAX_CRI_SOCKET_BYTES));
        for text in ["", "/", "crio", "unix://run/a", "tcp://a:1", "/a b", "/a\"", "/a\nb: c", "/$a", "/a#", &long] {
            assert!(text.parse::<CriSocket>().is_err(), "{text:?}");
        }
    }
}
