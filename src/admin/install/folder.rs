//! The administrator's folder: `settings.json`, `machines`, `seen.json`, the certificates in `pki/`, and the image's
//! files in `node/`.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::found;
use super::settings::Settings;
use super::state::Seen;
use crate::admin::Say;
use crate::admin::workload::{self, SECRET_FILES};
use crate::base::files::{self, PRIVATE, PUBLIC};
use crate::base::text::{from_base64, from_json, to_base64};
use crate::identity::Source;
use crate::kube::manifest::Object;
use crate::pki::{Certificate, HostName, pem};

/// Where the files of `node/` are on a node.
pub const ON_NODE: &str = "/etc/node-authorizer";
const CLIENT_FILES: [&str; 2] = ["client.pem", "client-key.pem"];

const CLIENT_ENV_HEADER: &str = "\
# `node-authorizer install` writes the settings below, and keeps any other that you add.
# `node-authorizer client --help` lists them all.
";
/// The variables in `client.env` that follow from the folder's settings.
const OWN_VARIABLES: [&str; 6] =
    ["AUTHORIZER", "NODE_AUTHORIZER_URL", "TLS_CLIENT_CA", "TLS_CERT", "TLS_PRIVATE_KEY", "KUBEADM"];

pub struct Folder<'a>(&'a Path);

/// What a node image needs to know.
pub struct NodeImage<'a> {
    pub source: &'a Source,
    pub server_names: &'a [HostName],
    pub port: u16,
    pub certificate: ClientCertificate,
    pub kubeadm: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientCertificate {
    None,
    Shared,
    /// Each machine has its own, which is added to its copy of the image.
    PerMachine,
}

impl<'a> Folder<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        ensure!(
            !path.join("ca.pem").exists(),
            "{0} is a folder of `certs`; move it into a new folder under the name pki, and give that one as --dir",
            path.display()
        );
        Ok(Self(path))
    }

    pub fn pki(&self) -> PathBuf {
        self.0.join("pki")
    }

    pub fn node(&self) -> PathBuf {
        self.0.join("node")
    }

    pub fn machines(&self) -> PathBuf {
        self.0.join("machines")
    }

    fn settings(&self) -> PathBuf {
        self.0.join("settings.json")
    }

    pub fn read_settings(&self) -> Result<Option<Settings>> {
        let path = self.settings();
        let read = || from_json(&files::read(&path)?).with_context(|| path.display().to_string());
        path.exists().then(read).transpose()
    }

    pub fn read_seen(&self) -> Result<Option<Seen>> {
        let path = self.0.join("seen.json");
        let remedy = || format!("{} is damaged; if a merge has left two versions, keep your own", path.display());
        path.exists().then(|| from_json(&files::read(&path)?).with_context(remedy)).transpose()
    }

    /// It is one line, so that no merge can mix two of them.
    pub fn write_seen(&self, seen: &Seen) -> Result<()> {
        files::update(&self.0.join("seen.json"), (serde_json::to_string(seen)? + "\n").as_bytes(), PUBLIC).map(drop)
    }

    pub fn has_in_pki(&self, name: &str) -> bool {
        self.pki().join(name).exists()
    }

    /// Copies what a lost folder lacks, and a certificate that somebody else has had issued again.
    pub fn take_from_secret(&self, secret: &Value, say: Say) -> Result<()> {
        let Some(running) = found::certificates(secret, "server.pem")?.into_iter().next() else { return Ok(()) };
        let is_lost = !self.has_in_pki("ca.pem");
        let own = self.read_certificates("server.pem")?.into_iter().find(|own| own.pin() == running.pin());
        let can_issue = own.is_some() && self.has_in_pki("ca-key.pem");
        for (name, is_wanted, mode) in [
            ("server-key.pem", (is_lost || can_issue) && !self.has_in_pki("server-key.pem"), PRIVATE),
            ("server.pem", own.map_or(is_lost, |own| own.not_before() < running.not_before()), PUBLIC),
            ("ca.pem", is_lost, PUBLIC),
        ] {
            if let Some(content) = secret[name].as_str().filter(|_| is_wanted) {
                write(&self.pki().join(name), &from_base64(content)?, mode, say)?;
            }
        }
        Ok(())
    }

    /// The certificates of a file in `pki/`, or none if it does not exist yet.
    pub fn read_certificates(&self, name: &str) -> Result<Vec<Certificate>> {
        let path = self.pki().join(name);
        if path.exists() { pem::read_certificates(&path) } else { Ok(Vec::new()) }
    }

    /// The folder's certificates or, where it lacks the file, the Secret's.
    pub fn certificates_or(&self, secret: &Value, name: &str) -> Result<Vec<Certificate>> {
        if self.has_in_pki(name) { self.read_certificates(name) } else { found::certificates(secret, name) }
    }

    /// A clone of the folder has no keys, and leaves the server the one that it has.
    pub fn secret(&self, secret: &Value) -> Result<Object> {
        let pin = |certificates: &[Certificate]| certificates.first().map(Certificate::pin);
        let keeps_key = pin(&self.read_certificates("server.pem")?) == pin(&found::certificates(secret, "server.pem")?);
        let mut data = Map::new();
        for name in SECRET_FILES {
            let content = match secret[name].as_str().filter(|_| keeps_key && !self.has_in_pki(name)) {
                Some(running) => running.to_owned(),
                None => to_base64(self.read_without_other_keys(name)?),
            };
            data.insert(name.to_owned(), content.into());
        }
        workload::with_data("Secret", workload::NAME, data.into())
    }

    /// The content of a file in `pki/`. A certificate's file may also hold its key, which must stay behind.
    fn read_without_other_keys(&self, name: &str) -> Result<zeroize::Zeroizing<Vec<u8>>> {
        let path = self.pki().join(name);
        if name.ends_with("-key.pem") {
            return files::read(&path);
        }
        Ok(pem::encode_certificates(&pem::read_certificates(&path)?)?.into_bytes().into())
    }

    /// `machines` is given only where it replaces the administrator's file, which may be a symbolic link.
    pub fn save(&self, settings: &Settings, machines: Option<&str>, say: Say) -> Result<()> {
        if let Some(text) = machines {
            write(&self.machines().canonicalize().unwrap_or_else(|_| self.machines()), text.as_bytes(), PUBLIC, say)?;
        }
        let ignore = self.0.join(".gitignore");
        if !ignore.exists() {
            files::create(&ignore, b"*-key.pem\n", PUBLIC)?;
        }
        write(&self.settings(), (serde_json::to_string_pretty(settings)? + "\n").as_bytes(), PUBLIC, say)
    }

    pub fn write_node_files(&self, image: &NodeImage, say: Say) -> Result<()> {
        let copy = |name: &str, mode| write(&self.node().join(name), &self.read_without_other_keys(name)?, mode, say);
        let path = self.node().join("client.env");
        let earlier = if path.exists() { files::read_text(&path)? } else { Default::default() };
        write(&path, (image.client_env() + &lines_of_the_operator(&earlier)).as_bytes(), PUBLIC, say)?;
        copy("ca.pem", PUBLIC)?;
        CLIENT_FILES.into_iter().try_for_each(|name| match image.certificate {
            ClientCertificate::Shared if self.has_in_pki(name) => copy(name, PRIVATE),
            ClientCertificate::Shared => {
                say(&format!("note: {} has no {name}, which a new node image needs", self.pki().display()));
                Ok(())
            }
            _ => files::remove(&self.node().join(name)),
        })
    }
}

fn write(path: &Path, content: &[u8], mode: u32, say: Say) -> Result<()> {
    if files::update(path, content, mode)? {
        say(&format!("wrote {}", path.display()));
    }
    Ok(())
}

/// What has been added to `client.env` by hand, such as `CRI_SOCKET` or `KUBEAPI_CA`.
fn lines_of_the_operator(client_env: &str) -> String {
    let is_ours = |line: &&str| {
        let sets_our_variable = line.split_once('=').is_some_and(|(name, _)| OWN_VARIABLES.contains(&name.trim()));
        sets_our_variable || CLIENT_ENV_HEADER.lines().any(|header| header == *line)
    };
    client_env.lines().filter(|line| !is_ours(line)).flat_map(|line| [line, "\n"]).collect()
}

impl NodeImage<'_> {
    /// It names no API server and no cluster CA, so the node follows the server.
    fn client_env(&self) -> String {
        // A loopback name is in a certificate for the server's own machine, and would lead a node to itself.
        let has_other = self.server_names.iter().any(|name| !name.is_loopback());
        let url = |name: &HostName| match name {
            HostName::Ip(address) => format!("https://{}", std::net::SocketAddr::new(*address, self.port)),
            HostName::Dns(name) => format!("https://{name}:{}", self.port),
        };
        let urls: Vec<_> = self.server_names.iter().filter(|name| !has_other || !name.is_loopback()).map(url).collect();
        let mut text = format!(
            "{CLIENT_ENV_HEADER}AUTHORIZER={}\nNODE_AUTHORIZER_URL={}\nTLS_CLIENT_CA={ON_NODE}/ca.pem\n",
            self.source.name,
            urls.join(",")
        );
        if self.certificate != ClientCertificate::None {
            let [certificate, key] = CLIENT_FILES;
            let _ = writeln!(text, "TLS_CERT={ON_NODE}/{certificate}\nTLS_PRIVATE_KEY={ON_NODE}/{key}");
        }
        if self.kubeadm {
            text.push_str("KUBEADM=true\n");
        }
        text
    }
}
