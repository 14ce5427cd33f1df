//! What the command line tells the sources.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::net::BaseUrl;
use crate::protocol::NodeName;

#[derive(Clone)]
pub struct NodeSettings {
    /// `--node-name`, or else the hostname.
    pub node_name: NodeName,
    pub certificate: Option<PathBuf>,
    pub metadata_url: Option<BaseUrl>,
    pub tpm: PathBuf,
}

#[derive(Default)]
pub struct ServerSettings {
    pub cluster_name: String,
    pub cluster_tag: String,
    pub client_common_name: String,
    pub metadata_url: Option<BaseUrl>,
    pub has_machines_file: bool,
    pub approves_serving_certificates: bool,
    /// The values given for the sources' own flags, each after its flag's name.
    pub values: Vec<(&'static str, String)>,
    /// The sources' own features that are turned on.
    pub features: Vec<&'static str>,
}

/// A flag of the `server` command that belongs to one source.
pub struct Flag {
    /// With its two dashes.
    pub name: &'static str,
    /// What the help calls its value.
    pub value_name: &'static str,
    /// It ends with the flag's variable, as `[$NAME]`.
    pub help: &'static str,
    pub is_repeatable: bool,
}

impl Flag {
    pub(super) const fn new(name: &'static str, value_name: &'static str, help: &'static str) -> Self {
        Self { name, value_name, help, is_repeatable: false }
    }

    pub(super) const fn repeatable(self) -> Self {
        Self { is_repeatable: true, ..self }
    }
}

impl ServerSettings {
    pub(super) fn all(&self, flag: &Flag) -> impl Iterator<Item = &str> {
        self.values.iter().filter(|(name, _)| *name == flag.name).map(|(_, value)| value.as_str())
    }

    pub(super) fn text(&self, flag: &Flag) -> Option<&str> {
        self.all(flag).next()
    }

    pub(super) fn path(&self, flag: &Flag) -> Option<PathBuf> {
        self.text(flag).map(PathBuf::from)
    }

    /// An error names the flag.
    pub(super) fn parsed<T>(&self, flag: &Flag, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
        self.text(flag).map(parse).transpose().context(flag.name)
    }

    /// The meaning of the word that was given. The first choice is the default.
    pub(super) fn choice<T: Copy>(&self, flag: &Flag, choices: [(&str, T); 2]) -> Result<T> {
        let [(default, _), (other, _)] = choices;
        let given = self.text(flag).unwrap_or(default);
        let chosen = choices.iter().find(|(word, _)| *word == given).map(|(_, meaning)| *meaning);
        chosen.with_context(|| format!("{} takes {default} or {other}, not {given:?}", flag.name))
    }
}
