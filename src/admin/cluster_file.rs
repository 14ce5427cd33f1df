//! The machines file that a cluster keeps in a ConfigMap.
//!
//! `install` records the rest of what it decides on the same object, so that one compare-and-swap settles everything.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::calls;
use super::workload::{NAMESPACE_PATH, SETUP_ANNOTATION, with_data};
use crate::identity::check_identity;
use crate::inventory::Machines;
use crate::kube::manifest::Object;
use crate::kube::{Api, JSON, MERGE_PATCH, accepted};

pub const TITLE: &str = "the cluster's machines file";
const CONFIG_MAP: &str = "node-authorizer-machines";
const HISTORY_ANNOTATION: &str = "node-authorizer/history";

#[derive(Clone, Default)]
pub struct ClusterFile {
    /// Without a byte-order mark, as a server reads it.
    pub text: String,
    /// The settings and public keys that `install` has last decided on.
    pub setup: Option<String>,
    /// The runs of `install`, newest first. They tell a cluster that has moved on from one that has gone back.
    pub history: Option<String>,
    /// `None` until it is stored.
    pub version: Option<String>,
}

impl ClusterFile {
    /// `None` if there is no ConfigMap, as when every server runs outside a pod.
    pub fn read(api: &Api) -> Result<Option<Self>> {
        let object = calls::get(api, &format!("{NAMESPACE_PATH}/configmaps/{CONFIG_MAP}"))?;
        Ok((!object.is_null()).then(|| Self::of(&object)))
    }

    fn of(object: &Value) -> Self {
        let (text, metadata) = (calls::text(&object["data"]["machines"]), &object["metadata"]);
        Self {
            text: text.strip_prefix('\u{feff}').unwrap_or(text).to_owned(),
            setup: metadata["annotations"][SETUP_ANNOTATION].as_str().map(str::to_owned),
            history: metadata["annotations"][HISTORY_ANNOTATION].as_str().map(str::to_owned),
            version: metadata["resourceVersion"].as_str().map(str::to_owned),
        }
    }

    pub fn parse(&self) -> Result<Machines> {
        Machines::parse(&self.text, check_identity).context(TITLE)
    }

    pub fn runs(&self) -> impl Iterator<Item = &str> {
        self.history.iter().flat_map(|history| history.split_whitespace())
    }

    pub fn object(&self) -> Result<Object> {
        let mut object = with_data("ConfigMap", CONFIG_MAP, json!({"machines": self.text}))?;
        object.body["metadata"]["annotations"] =
            json!({SETUP_ANNOTATION: self.setup, HISTORY_ANNOTATION: self.history});
        Ok(object)
    }

    /// Gives its new version. `None` means that somebody has changed it since it was read, and that nothing was stored.
    pub fn store(&self, api: &Api) -> Result<Option<Self>> {
        let Object { mut body, path, title, .. } = self.object()?;
        body["metadata"]["resourceVersion"] = json!(self.version);
        let reply = match self.version {
            None => api.send("POST", &format!("{NAMESPACE_PATH}/configmaps"), JSON, &body, calls::deadline()),
            Some(_) => api.send("PATCH", &path, MERGE_PATCH, &body, calls::deadline()),
        };
        let stored = reply.and_then(|reply| (reply.status != 409).then(|| accepted(reply)?.value()).transpose());
        Ok(stored.with_context(|| calls::FailedCall(format!("cannot apply {title}")))?.as_ref().map(Self::of))
    }

    /// Edits the newest version, again if somebody else was first. Where the cluster has no file, it does nothing.
    pub fn edit(api: &Api, edit: &dyn Fn(&mut Self)) -> Result<()> {
        calls::until_stored(TITLE, &mut || {
            let Some(mut file) = Self::read(api)? else { return Ok(true) };
            edit(&mut file);
            Ok(file.store(api)?.is_some())
        })
    }
}
