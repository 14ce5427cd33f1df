//! The objects that run the server in a cluster: its Secret, its two ConfigMaps and its DaemonSet.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use super::calls;
use crate::base::secret::Secret;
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
pub const MACHINES_CONFIG_MAP: &str = "node-authorizer-machines";
pub const MACHINES_KEY: &str = "machines";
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

pub struct Workload<'a> {
    pub image: &'a str,
    pub cluster_name: &'a str,
    pub port: u16,
    pub variables: &'a Variables,
    pub setup: &'a str,
}

impl Workload<'_> {
    /// The settings and the DaemonSet, in the order of applying them.
    pub fn objects(&self) -> Result<Vec<Object>> {
        Ok(vec![with_data("ConfigMap", NAME, json!(self.variables))?, self.daemon_set()?])
    }

    fn daemon_set(&self) -> Result<Object> {
        let mut body = documents(DAEMON_SET_YAML)?.pop().context("the built-in DaemonSet is empty")?;
        body["metadata"]["annotations"][SETUP_ANNOTATION] = self.setup.into();
        let pod = &mut body["spec"]["template"];
        let annotations = &mut pod["metadata"]["annotations"];
        annotations["dns.alpha.kubernetes.io/internal"] = format!("{NAME}-internal.{}", self.cluster_name).into();
        annotations["prometheus.io/port"] = self.port.to_string().into();
        // A pod reads its variables only as it starts. This makes a change of settings replace the pods.
        annotations["node-authorizer/settings"] = sha256_hex(json!(self.variables).to_string().as_bytes()).into();
        let container = &mut pod["spec"]["containers"][0];
        container["image"] = self.image.into();
        container["ports"][0]["containerPort"] = self.port.into();
        Object::for_workload(body)
    }
}

/// A Secret or a ConfigMap.
pub fn with_data(kind: &str, name: &str, data: Value) -> Result<Object> {
    let metadata = json!({"name": name, "namespace": "kube-system", "labels": {"k8s-app": NAME}});
    Object::for_workload(json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "data": data}))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WithData {
    data: BTreeMap<String, Secret>,
}

/// The data of `configmaps/NAME` or `secrets/NAME` in `kube-system`. A Secret's values are in base64.
pub fn read_data(api: &Api, resource: &str, name: &str) -> Result<Option<BTreeMap<String, Secret>>> {
    let object = calls::get::<WithData>(api, &format!("{NAMESPACE_PATH}/{resource}/{}", encode(name)))?;
    Ok(object.map(|object| object.data))
}

/// The parts of a stored DaemonSet that we read.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DaemonSet {
    pub metadata: Metadata,
    spec: DaemonSetSpec,
    pub status: DaemonSetStatus,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub resource_version: String,
    pub annotations: BTreeMap<String, String>,
    pub generation: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DaemonSetStatus {
    pub observed_generation: u64,
    pub desired_number_scheduled: u64,
    pub updated_number_scheduled: u64,
    pub number_available: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DaemonSetSpec {
    template: PodTemplate,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodTemplate {
    spec: PodSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodSpec {
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    name: String,
    pub image: String,
    pub args: Vec<String>,
    env_from: Vec<VariableSource>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VariableSource {
    config_map_ref: Option<Named>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Named {
    pub name: String,
}

impl Metadata {
    pub fn setup(&self) -> Option<&str> {
        self.annotations.get(SETUP_ANNOTATION).map(String::as_str)
    }
}

impl DaemonSet {
    pub fn read(api: &Api) -> Result<Option<Self>> {
        calls::get(api, DAEMON_SET_PATH)
    }

    pub fn server(&self) -> Option<&Container> {
        self.spec.template.spec.containers.iter().find(|container| container.name == NAME)
    }
}

impl Container {
    /// The ConfigMaps that hold its settings. The kustomization adds a hash to the name.
    pub fn settings_config_maps(&self) -> impl Iterator<Item = &str> {
        self.env_from.iter().filter_map(|source| Some(source.config_map_ref.as_ref()?.name.as_str()))
    }

    /// What an edit by hand has added, and what applying the built-in DaemonSet would silently drop.
    pub fn addition_by_hand(&self) -> Option<&str> {
        let is_built_in = |word: &&String| DAEMON_SET_YAML.lines().any(|line| line.trim() == format!("- {word}"));
        let has_other_source = self.env_from.iter().any(|source| source.config_map_ref.is_none());
        let argument = self.args.iter().find(|word| !is_built_in(word)).map(String::as_str);
        argument.or(has_other_source.then_some("envFrom with a Secret"))
    }
}
