//! A KubeletConfiguration, as in the cluster's `kubelet-config` and the node's `config.yaml`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::socket::CriSocket;
use crate::base::text::{documents, from_value};

const KIND: &str = "KubeletConfiguration";
const GROUP: &str = "kubelet.config.k8s.io";
const ENDPOINT_KEY: &str = "containerRuntimeEndpoint";

/// It keeps the text that it came from. Kubelet reads YAML 1.1 and our library writes YAML 1.2, so
/// writing it afresh would turn the string "yes" into a boolean.
pub struct KubeletConfig {
    text: String,
    document: Value,
    fields: Fields,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Fields {
    api_version: String,
    kind: String,
    authentication: Option<Authentication>,
    container_runtime_endpoint: Option<String>,
    resolv_conf: Option<String>,
}

#[derive(Deserialize)]
struct Authentication {
    x509: Option<X509>,
}

#[derive(Deserialize)]
struct X509 {
    #[serde(rename = "clientCAFile")]
    client_ca_file: Option<String>,
}

impl KubeletConfig {
    pub fn parse(text: &str) -> Result<Self> {
        let Ok([document]) = <[Value; 1]>::try_from(documents(text)?) else {
            bail!("it must hold exactly one YAML document");
        };
        let fields: Fields = from_value(document.clone())?;
        ensure!(fields.kind == KIND && fields.api_version.starts_with(GROUP), "it is not a {KIND} of {GROUP}");
        Ok(Self { text: text.to_owned(), document, fields })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The CA by which kubelet knows its callers. Kubelet exits if that file is missing.
    pub fn client_ca_file(&self) -> Option<PathBuf> {
        let file = self.fields.authentication.as_ref()?.x509.as_ref()?.client_ca_file.as_ref();
        file.filter(|file| !file.is_empty()).map(PathBuf::from)
    }

    pub fn socket(&self) -> Option<CriSocket> {
        self.fields.container_runtime_endpoint.as_ref()?.parse().ok()
    }

    pub fn with_socket(self, socket: &CriSocket) -> Result<Self> {
        self.with(ENDPOINT_KEY, socket.as_str())
    }

    /// A `resolvConf` that the cluster sets wins, even an empty one.
    pub fn with_default_resolv_conf(self, path: &str) -> Result<Self> {
        if self.fields.resolv_conf.is_some() { Ok(self) } else { self.with("resolvConf", path) }
    }

    /// Sets a top-level key to a value that needs no quotes.
    fn with(mut self, key: &str, value: &str) -> Result<Self> {
        self.document.as_object_mut().context("it is not a mapping")?.insert(key.to_owned(), value.into());
        let prefix = format!("{key}:");
        let others: String =
            self.text.lines().filter(|line| !line.starts_with(&prefix)).flat_map(|line| [line, "\n"]).collect();
        match Self::parse(&format!("{others}{prefix} {value}\n")) {
            Ok(edited) if edited.document == self.document => Ok(edited),
            // It is not written with one key to a line. Kubelet takes JSON too.
            _ => Self::parse(&format!("{:#}\n", self.document)),
        }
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
        let rest = "# A note.\nregisterWithTaints:\n- {key: a, value: \"yes\"}\nfailSwapOn: no\n";
        let edited = config(&format!("containerRuntimeEndpoint: \"\"\n{rest}")).with_socket(&socket).unwrap();
        assert_eq!(edited.text(), format!("{HEAD}{rest}containerRuntimeEndpoint: unix:///run/crio.sock\n"));
        assert_eq!(edited.socket(), Some(socket));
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
            assert_eq!(edited.fields.resolv_conf.unwrap(), expected);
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
        assert_eq!(config("authentication: {x509: {clientCAFile: /ca}}").client_ca_file(), Some("/ca".into()));
        for rest in ["", "authentication:", "authentication: {x509: {}}", "authentication: {x509: {clientCAFile: ''}}"]
        {
            assert_eq!(config(rest).client_ca_file(), None);
        }
    }
}
