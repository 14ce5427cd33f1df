//! Kubelet's own kubeconfig.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use zeroize::Zeroizing;

use super::cert_dir::CLIENT;
use crate::base::files::{self, folder_of};
use crate::base::secret::Secret;
use crate::base::text::documents;
use crate::client::cluster::Cluster;
use crate::kube::kubeconfig::{Access, File, Selection, User, beside};
use crate::pki::pem;

pub struct Kubeconfig {
    pub path: PathBuf,
    text: Zeroizing<String>,
    current: Selection,
}

impl Kubeconfig {
    /// Succeeds also if the files that it names are missing or damaged.
    pub fn read(path: &Path) -> Result<Self> {
        let text = files::read_text(path)?;
        Ok(Self { path: path.to_owned(), current: current_context(&text, path)?, text })
    }

    /// Loads it with its CA, certificate and key, as kubelet does.
    pub fn access(&self) -> Result<Access> {
        let (Selection { cluster, user, .. }, path) = (&self.current, self.path.display());
        // Kubelet refuses a file that gives one of these in both ways, which an edit by hand easily does.
        for (key, file, inline) in [
            ("certificate-authority", &cluster.certificate_authority, &cluster.certificate_authority_data),
            ("client-certificate", &user.client_certificate, &user.client_certificate_data),
            ("client-key", &user.client_key, &user.client_key_data),
        ] {
            ensure!(file.is_none() || inline.is_none(), "kubeconfig {path} has both {key} and {key}-data");
        }
        Access::load(&self.current).with_context(|| format!("kubeconfig {path}"))
    }

    /// The address and the CA, which are worth knowing also when the certificate has gone.
    pub fn cluster(&self) -> Option<Cluster> {
        let without_user = Selection { user: User::default(), ..current_context(&self.text, &self.path).ok()? };
        let Access { server, roots, .. } = Access::load(&without_user).ok()?;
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

    /// Writes the new bundle into each of kubelet's CA files that holds just the old one. They are the file that
    /// this kubeconfig names, and kubeadm's `pki/ca.crt`, which kubelet checks its own clients against.
    /// Files outside this kubeconfig's folder, and the `spared` ones, have other users and are left alone.
    pub fn update_ca_files(&self, new: &Cluster, spared: &[&Path]) -> Result<()> {
        let Some(old) = self.cluster().filter(|old| !old.has_exactly(&new.roots)) else { return Ok(()) };
        let folder = folder_of(&self.path);
        let is_spared = |path: &Path| spared.iter().any(|it| it.canonicalize().ok() == path.canonicalize().ok());
        let named = self.ca_file().filter(|path| path.starts_with(folder));
        for path in [folder.join("pki/ca.crt")].into_iter().chain(named) {
            if !is_spared(&path) && pem::read_certificates(&path).is_ok_and(|held| old.has_exactly(&held)) {
                files::replace_as(&path, pem::encode_certificates(&new.roots)?.as_bytes(), files::PUBLIC)?;
            }
        }
        Ok(())
    }

    /// Points it at another address or CA. It is edited as a document, so that it keeps the fields that we do not know.
    pub fn update(&self, new: &Cluster, spared: &[&Path]) -> Result<()> {
        // The CA files go first, so that after a power cut the next run still finds the kubeconfig out of date.
        self.update_ca_files(new, spared)?;
        let mut document = documents(&self.text)?.pop().unwrap_or_default();
        let cluster = current_cluster(&mut document).context("kubelet's kubeconfig has no current cluster")?;
        cluster.insert("server".into(), new.url.to_string().into());
        let named_bundle = self.ca_file().and_then(|path| pem::read_certificates(&path).ok());
        if named_bundle.is_some_and(|bundle| new.has_exactly(&bundle)) {
            cluster.remove("certificate-authority-data");
        } else {
            cluster.remove("certificate-authority");
            cluster.insert("certificate-authority-data".into(), new.inline_roots()?.into());
        }
        files::replace(&self.path, Secret::new(format!("{document:#}\n")).expose().as_bytes())
    }

    fn ca_file(&self) -> Option<PathBuf> {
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
