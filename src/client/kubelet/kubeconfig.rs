//! Kubelet's own kubeconfig.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use zeroize::Zeroizing;

use super::cert_dir::CLIENT;
use super::pair::Pair;
use crate::base::files::{self, folder_of};
use crate::base::secret::Secret;
use crate::base::text::{documents, from_base64};
use crate::client::change::Change;
use crate::client::cluster::Cluster;
use crate::kube::kubeconfig::{Access, File, Selection, User, beside};

pub struct Kubeconfig {
    pub path: PathBuf,
    pub text: Zeroizing<String>,
    current: Selection,
}

impl Kubeconfig {
    /// Succeeds also if the files that it names are missing or damaged.
    pub fn read(path: &Path) -> Result<Self> {
        let text = files::read_text(path)?;
        Ok(Self { path: path.to_owned(), current: current_context(&text, path)?, text })
    }

    /// Loads it with its CA, certificate and key, as kubelet does.
    pub fn pair(&self) -> Result<Pair> {
        let (Selection { cluster, user, .. }, path) = (&self.current, self.path.display());
        // Kubelet refuses a file that gives one of these in both ways, which an edit by hand easily does.
        for (key, file, inline) in [
            ("certificate-authority", &cluster.certificate_authority, &cluster.certificate_authority_data),
            ("client-certificate", &user.client_certificate, &user.client_certificate_data),
            ("client-key", &user.client_key, &user.client_key_data),
        ] {
            ensure!(file.is_none() || inline.is_none(), "kubeconfig {path} has both {key} and {key}-data");
        }
        let load = |file: &Option<String>, inline: &Option<Secret>| match (file, inline) {
            (Some(file), _) => files::read(&beside(&self.path, file)),
            (None, Some(inline)) => from_base64(inline.expose()).map(Zeroizing::new),
            (None, None) => Err(anyhow::anyhow!("it has no client certificate with a key")),
        };
        let pair = self.access().and_then(|_| {
            let certificates = load(&user.client_certificate, &user.client_certificate_data)?;
            Pair::parse(&certificates, &load(&user.client_key, &user.client_key_data)?)
        });
        pair.with_context(|| format!("kubeconfig {path}"))
    }

    /// All but the user, which is worth knowing also when the certificate has gone.
    pub fn access(&self) -> Result<Access> {
        Access::load(&Selection { user: User::default(), ..current_context(&self.text, &self.path)? })
    }

    pub fn cluster(&self) -> Option<Cluster> {
        let Access { server, roots, .. } = self.access().ok()?;
        Some(Cluster { url: server, roots: roots.unwrap_or_default() })
    }

    /// Whether the user has a token, a password or a plugin. Kubelet never writes those.
    pub fn has_other_credentials(&self) -> bool {
        let User { token, token_file, username, exec, auth_provider, .. } = &self.current.user;
        token.is_some() || token_file.is_some() || username.is_some() || exec.is_some() || auth_provider.is_some()
    }

    /// Kubelet's `--cert-dir`, if kubelet wrote this file itself.
    pub fn cert_dir(&self) -> Option<PathBuf> {
        let certificate = beside(&self.path, self.current.user.client_certificate.as_ref()?);
        certificate.ends_with(format!("{CLIENT}-current.pem")).then(|| folder_of(&certificate).to_owned())
    }

    /// Points it at another address and, with `inline_roots`, other CAs. It is edited as a document, so that it keeps
    /// the fields that we do not know. The result is YAML in kubelet's layout, because other tools edit it by line.
    pub fn pointed_at(&self, new: &Cluster, inline_roots: bool) -> Result<Option<Change>> {
        let mut document = documents(&self.text)?.pop().unwrap_or_default();
        let cluster = current_cluster(&mut document).context("kubelet's kubeconfig has no current cluster")?;
        cluster.insert("server".into(), new.url.to_string().into());
        if inline_roots {
            cluster.remove("certificate-authority");
            cluster.insert("certificate-authority-data".into(), new.inline_roots()?.into());
        }
        Ok(Change::write(&self.path, yaml_serde::to_string(&document)?, files::PRIVATE, &format!("to {new}")))
    }

    pub fn ca_file(&self) -> Option<PathBuf> {
        Some(beside(&self.path, self.current.cluster.certificate_authority.as_ref()?))
    }
}

fn current_context(text: &str, path: &Path) -> Result<Selection> {
    let selection = File::parse(text, path).and_then(|file| Selection::choose(&[file], None));
    selection.with_context(|| format!("kubeconfig {}", path.display()))
}

fn current_cluster(document: &mut Value) -> Option<&mut Map<String, Value>> {
    fn entry<'a>(document: &'a mut Value, kind: &str, name: &Value) -> Option<&'a mut Value> {
        let entries = document.get_mut(format!("{kind}s"))?.as_array_mut()?;
        entries.iter_mut().find(|entry| entry.get("name") == Some(name))?.get_mut(kind)
    }
    let context = document.get("current-context")?.clone();
    let cluster = entry(document, "context", &context)?.get("cluster")?.clone();
    entry(document, "cluster", &cluster)?.as_object_mut()
}
