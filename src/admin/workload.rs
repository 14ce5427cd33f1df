//! The objects that run the server in a cluster: its Secret, its settings and its DaemonSet.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::calls::{self, items, text};
use crate::base::text::documents;
use crate::kube::Api;
use crate::kube::manifest::Object;
use crate::net::encode;
use crate::pki::sha256_hex;

const DAEMON_SET_YAML: &str = include_str!("../../packaging/kubernetes/daemonset.yaml");

pub const NAMESPACE_PATH: &str = "/api/v1/namespaces/kube-system";
pub const DAEMON_SET_PATH: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/node-authorizer";
/// The name of the DaemonSet, its container, the Secret, and the ConfigMap of settings.
pub const NAME: &str = "node-authorizer";
/// What `install` has decided, on the machines file's ConfigMap. The DaemonSet gets the same once it is applied.
pub const SETUP_ANNOTATION: &str = "node-authorizer/setup";
/// The files of the Secret. The CA's key is not among them.
pub const SECRET_FILES: [&str; 3] = ["ca.pem", "server.pem", "server-key.pem"];

/// What the DaemonSet's own arguments and variables give the server.
pub const FIXED_VARIABLES: [(&str, &str); 4] = [
    ("TLS_CERT", "/certs/server.pem"),
    ("TLS_PRIVATE_KEY", "/certs/server-key.pem"),
    ("TLS_CLIENT_CA", "/certs/ca.pem"),
    ("MACHINES", "/machines/machines"),
];

pub type Variables = BTreeMap<String, String>;

pub fn daemon_set(image: &str, cluster_name: &str, port: u16, variables: &Variables, setup: &str) -> Result<Object> {
    let mut body = documents(DAEMON_SET_YAML)?.pop().context("the built-in DaemonSet is empty")?;
    body["metadata"]["annotations"][SETUP_ANNOTATION] = setup.into();
    let pod = &mut body["spec"]["template"];
    let annotations = &mut pod["metadata"]["annotations"];
    annotations["dns.alpha.kubernetes.io/internal"] = format!("{NAME}-internal.{cluster_name}").into();
    annotations["prometheus.io/port"] = port.to_string().into();
    // A pod reads its variables only as it starts. This makes a change of settings replace the pods.
    annotations["node-authorizer/settings"] = sha256_hex(json!(variables).to_string().as_bytes()).into();
    let container = &mut pod["spec"]["containers"][0];
    container["image"] = image.into();
    container["ports"][0]["containerPort"] = port.into();
    Object::for_workload(body)
}

/// A Secret or a ConfigMap.
pub fn with_data(kind: &str, name: &str, data: Value) -> Result<Object> {
    let metadata = json!({"name": name, "namespace": "kube-system", "labels": {"k8s-app": NAME}});
    Object::for_workload(json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "data": data}))
}

/// The data of `configmaps/NAME` or `secrets/NAME` in `kube-system`, or `Null`. A Secret's values are in base64.
pub fn read_data(api: &Api, resource: &str, name: &str) -> Result<Value> {
    Ok(calls::get(api, &format!("{NAMESPACE_PATH}/{resource}/{}", encode(name)))?["data"].take())
}

/// Only a cluster that kubeadm made has one.
pub fn kubelet_config(api: &Api) -> Result<Option<Value>> {
    let data = read_data(api, "configmaps", "kubelet-config")?;
    Ok(documents(text(&data["kubelet"])).context("the ConfigMap kube-system/kubelet-config")?.pop())
}

/// As it is stored, or `Null`.
pub struct DaemonSet(pub Value);

impl DaemonSet {
    pub fn read(api: &Api) -> Result<Self> {
        calls::get(api, DAEMON_SET_PATH).map(Self)
    }

    pub fn setup(&self) -> Option<&str> {
        self.0["metadata"]["annotations"][SETUP_ANNOTATION].as_str()
    }

    pub fn server(&self) -> Option<&Value> {
        items(&self.0["spec"]["template"]["spec"]["containers"]).iter().find(|container| container["name"] == NAME)
    }

    /// The ConfigMaps that hold the server's settings. The kustomization adds a hash to the name.
    pub fn settings_config_maps(&self) -> impl Iterator<Item = &str> {
        let sources = self.server().into_iter().flat_map(|server| items(&server["envFrom"]));
        sources.filter_map(|source| source["configMapRef"]["name"].as_str())
    }

    /// What an edit by hand has added, and what applying the built-in DaemonSet would silently drop.
    pub fn addition_by_hand(&self) -> Option<&str> {
        let server = self.server()?;
        let is_built_in = |word: &str| DAEMON_SET_YAML.lines().any(|line| line.trim() == format!("- {word}"));
        let has_other_source = items(&server["envFrom"]).iter().any(|source| source["configMapRef"].is_null());
        let argument = items(&server["args"]).iter().map(text).find(|word| !is_built_in(word));
        argument.or(has_other_source.then_some("envFrom with a Secret"))
    }
}
