//! `kubeadm-flags.env`, from which kubeadm's drop-in gives kubelet its flags.

use std::fmt;

use anyhow::{Context, Result};

use super::socket::CriSocket;
use crate::protocol::NodeName;

const VARIABLE: &str = "KUBELET_KUBEADM_ARGS=";
const NAME_FLAG: &str = "--hostname-override";
const SOCKET_FLAG: &str = "--container-runtime-endpoint";
/// kubeadm wrote this up to 1.34. Kubelet needs it in no version that we support, and rejects it from 1.35.
const PAUSE_IMAGE_FLAG: &str = "--pod-infra-container-image";

#[derive(Default)]
pub struct KubeletFlags {
    words: Vec<String>,
}

impl KubeletFlags {
    pub fn parse(text: &str) -> Result<Self> {
        let value = text.lines().rev().find_map(|line| line.trim().strip_prefix(VARIABLE));
        let value = value.context("it does not set KUBELET_KUBEADM_ARGS")?;
        let unquoted = match value.chars().next() {
            Some(quote @ ('"' | '\'')) => value[1..].strip_suffix(quote).context("its quote is not closed")?,
            _ => value,
        };
        Ok(Self { words: unquoted.split_whitespace().map(str::to_owned).collect() })
    }

    pub fn socket(&self) -> Option<CriSocket> {
        self.value(SOCKET_FLAG)?.parse().ok()
    }

    /// The flags for a node that joins. What an earlier `kubeadm join` was given, such as `--node-ip`,
    /// stays, unless it was for another node. The name is always there, because it may differ from
    /// the hostname, and because kubeadm 1.35.0 cannot upgrade a node whose file has no flag.
    pub fn for_node(mut self, name: &NodeName, socket: Option<&CriSocket>) -> Self {
        if self.value(NAME_FLAG).is_some_and(|earlier| !earlier.eq_ignore_ascii_case(name.as_str())) {
            self.words.clear();
        }
        self.set(PAUSE_IMAGE_FLAG, None);
        self.set(SOCKET_FLAG, socket.map(CriSocket::as_str));
        self.set(NAME_FLAG, Some(name.as_str()));
        self
    }

    fn value(&self, flag: &str) -> Option<&str> {
        let at = self.words.iter().rposition(|word| is_flag(word, flag))?;
        self.words[at].split_once('=').map(|(_, value)| value).or(self.words.get(at + 1).map(String::as_str))
    }

    fn set(&mut self, flag: &str, value: Option<&str>) {
        while let Some(position) = self.words.iter().position(|word| is_flag(word, flag)) {
            // A flag that is written without `=` has its value in the next word.
            let word_count = if self.words[position] == flag { 2 } else { 1 };
            self.words.drain(position..self.words.len().min(position + word_count));
        }
        self.words.extend(value.map(|value| format!("{flag}={value}")));
    }
}

fn is_flag(word: &str, flag: &str) -> bool {
    word.split('=').next() == Some(flag)
}

/// kubeadm reads only a file that starts with the variable, so there is no comment.
impl fmt::Display for KubeletFlags {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "{VARIABLE}\"{}\"", self.words.join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_join_keeps_only_this_nodes_other_flags() {
        for (before, after) in [
            (r#""""#, "--hostname-override=a"),
            (r#""--node-ip=10.0.0.1""#, "--node-ip=10.0.0.1 --hostname-override=a"),
            ("'--hostname-override A --v 2'", "--v 2 --hostname-override=a"),
            ("--container-runtime-endpoint=unix:///old", "--hostname-override=a"),
            ("--pod-infra-container-image=pause:3.10", "--hostname-override=a"),
            (r#""--hostname-override=b --node-ip=10.0.0.1""#, "--hostname-override=a"),
        ] {
            let flags = KubeletFlags::parse(&format!("# A note.\r\n{VARIABLE}{before}\r\n")).unwrap();
            assert_eq!(flags.for_node(&"a".parse().unwrap(), None).to_string(), format!("{VARIABLE}\"{after}\"\n"));
        }
    }

    #[test]
    fn the_socket_is_read_back() {
        let socket = "/run/crio.sock".parse().unwrap();
        let written = KubeletFlags::default().for_node(&"a".parse().unwrap(), Some(&socket)).to_string();
        assert_eq!(KubeletFlags::parse(&written).unwrap().socket(), Some(socket));
    }

    #[test]
    fn a_cut_file_is_damaged() {
        for text in ["", "\0\0", "KUBELET_KUBE", "KUBELET_KUBEADM_ARGS=\"", "KUBELET_KUBEADM_ARGS=\"--node-ip=10."] {
            assert!(KubeletFlags::parse(text).is_err(), "{text:?}");
        }
    }
}
