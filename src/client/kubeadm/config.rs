//! A KubeletConfiguration, as in the cluster's `kubelet-config` and the node's `config.yaml`.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::socket::CriSocket;
use crate::base::text::documents;

const KIND: &str = "KubeletConfiguration";
const GROUP: &str = "kubelet.config.k8s.io";
const ENDPOINT_KEY: &str = "containerRuntimeEndpoint";

/// It keeps the text that it came from. Kubelet reads YAML 1.1 and our library writes YAML 1.2, so
/// writing it afresh would turn the string "yes" into a boolean.
#[derive(Clone)]
pub struct KubeletConfig {
    text: String,
    document: Value,
}

impl KubeletConfig {
    pub fn parse(text: &str) -> Result<Self> {
        let Ok([document]) = <[Value; 1]>::try_from(documents(text)?) else {
            bail!("it must hold exactly one YAML document");
        };
        let is_in_group = document["apiVersion"].as_str().is_some_and(|version| version.starts_with(GROUP));
        ensure!(document["kind"] == KIND && is_in_group, "it is not a {KIND} of {GROUP}");
        let authentication = &document["authentication"];
        ensure!(authentication.is_null() || authentication.is_object(), "its authentication is not a mapping");
        Ok(Self { text: text.to_owned(), document })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The CA by which kubelet knows its callers. Kubelet exits if that file is missing.
    pub fn client_ca_file(&self) -> Option<&str> {
        self.document["authentication"]["x509"]["clientCAFile"].as_str().filter(|file| !file.is_empty())
    }

    pub fn socket(&self) -> Option<CriSocket> {
        self.document[ENDPOINT_KEY].as_str()?.parse().ok()
    }

    /// A top-level switch, if it is set.
    pub fn switch(&self, key: &str) -> Option<bool> {
        self.document[key].as_bool().or_else(|| as_yaml_1_1_boolean(self.document[key].as_str()?))
    }

    pub fn with_socket(self, socket: &CriSocket) -> Result<Self> {
        self.with(ENDPOINT_KEY, socket.as_str())
    }

    /// A `resolvConf` that the cluster sets wins, even an empty one.
    pub fn with_default_resolv_conf(self, path: &str) -> Result<Self> {
        if self.document["resolvConf"].is_null() { self.with("resolvConf", path) } else { Ok(self) }
    }

    /// Sets a top-level key to a value that needs no quotes. Its line goes before `kind`, which is sure to be inside
    /// the document.
    fn with(mut self, key: &str, value: &str) -> Result<Self> {
        self.document.as_object_mut().context("it is not a mapping")?.insert(key.to_owned(), value.into());
        let mut text = String::new();
        for line in self.text.lines().filter(|line| !line.trim_start().starts_with(&format!("{key}:"))) {
            if let Some((indent, _)) = line.split_once("kind:").filter(|(indent, _)| indent.trim().is_empty()) {
                text += &format!("{indent}{key}: {value}\n");
            }
            text += &format!("{line}\n");
        }
        if let Some(edited) = Self::parse(&text).ok().filter(|edited| edited.document == self.document) {
            return Ok(edited);
        }
        // It is not written with one key to a line. Kubelet takes JSON too, unless that turns a switch into text.
        let mut words = self.text.split(|character: char| character.is_whitespace() || ",[]{}".contains(character));
        ensure!(words.all(|word| as_yaml_1_1_boolean(word).is_none()), "write its switches as true and false");
        Self::parse(&format!("{:#}\n", self.document))
    }
}

fn as_yaml_1_1_boolean(word: &str) -> Option<bool> {
    match word.to_ascii_lowercase().as_str() {
        "y" | "yes" | "on" => Some(true),
        "n" | "no" | "off" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HEAD: &str = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n";

    fn config(rest: &str) -> KubeletConfig {
        KubeletConfig::parse(&format!("{HEAD}{rest}")).unwrap()
    }

    #[test]
    fn only_the_sockets_line_changes() {
        let socket = "/run/crio.sock".parse().unwrap();
        let rest = "# A note.\nregisterWithTaints:\n- {key: a, value: \"yes\"}\nfailSwapOn: no\n---\n";
        let edited = config(&format!("containerRuntimeEndpoint: \"\"\n{rest}")).with_socket(&socket).unwrap();
        assert_eq!(edited.text(), HEAD.replace("kind", "containerRuntimeEndpoint: unix:///run/crio.sock\nkind") + rest);
        assert_eq!((edited.socket(), edited.switch("failSwapOn")), (Some(socket.clone()), Some(false)));
        let on_one_line = format!("{{{}failSwapOn: no}}", HEAD.replace('\n', ", "));
        assert!(KubeletConfig::parse(&on_one_line).unwrap().with_socket(&socket).is_err());
    }

    #[test]
    fn every_way_to_write_it_gives_the_same_document() {
        let mut expected =
            json!({"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": KIND, "maxPods": 42, ENDPOINT_KEY: ""});
        let texts = [
            expected.to_string(),
            format!("{HEAD}maxPods: 42"),
            format!("---\n{HEAD}maxPods: 42\n").replace('\n', "\r\n"),
            format!("{HEAD}maxPods: 42\n---\n"),
            format!("{HEAD}maxPods: 42\n{ENDPOINT_KEY}:\n  unix:///old\n"),
            format!("  {}maxPods: 42\n", HEAD.replace('\n', "\n  ")),
        ];
        expected[ENDPOINT_KEY] = "unix:///new".into();
        for text in texts {
            let edited = KubeletConfig::parse(&text).unwrap().with_socket(&"/new".parse().unwrap()).unwrap();
            assert_eq!(documents(edited.text()).unwrap(), [expected.clone()], "{text}");
        }
    }

    #[test]
    fn the_clusters_resolv_conf_wins() {
        for (rest, expected) in [("", "/own"), ("resolvConf: /theirs\n", "/theirs"), ("resolvConf: \"\"\n", "")] {
            let edited = config(rest).with_default_resolv_conf("/own").unwrap();
            assert_eq!(edited.document["resolvConf"], expected);
        }
    }

    #[test]
    fn what_kubelet_could_not_load_is_refused() {
        let twice = format!("{HEAD}---\n{HEAD}");
        let wrong_type = format!("{HEAD}authentication: 3\n");
        for text in ["", "\0\0\0", "{", "a", "maxPods: 1", "apiVersion: v1\nkind: ConfigMap", &twice, &wrong_type] {
            assert!(KubeletConfig::parse(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn the_client_ca_is_optional() {
        assert_eq!(config("authentication: {x509: {clientCAFile: /ca}}").client_ca_file(), Some("/ca"));
        for rest in ["", "authentication:", "authentication: {x509: {}}", "authentication: {x509: {clientCAFile: ''}}"]
        {
            assert_eq!(config(rest).client_ca_file(), None);
        }
    }
}
