//! Where the API server is and who we are to it: from a kubeconfig, or from a pod's service account.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use zeroize::Zeroizing;

use crate::base::files;
use crate::base::json::items;
use crate::base::secret::Secret;
use crate::base::text::{documents, from_base64, to_base64};
use crate::net::BaseUrl;
use crate::pki::{Certificate, Credential, PrivateKey, pem};
use crate::protocol::Token;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub struct Access {
    pub server: BaseUrl,
    /// The name in the server's certificate, if it is not the URL's.
    pub server_name: Option<String>,
    pub proxy: Option<Secret>,
    /// `None` trusts the public web.
    pub roots: Option<Vec<Certificate>>,
    pub credential: Option<Credential>,
    pub token: Option<Secret>,
    /// What the kubeconfig asks for that kubelet could do and we do not.
    pub unsupported: Option<&'static str>,
    /// Every file that this came from.
    pub files: Vec<PathBuf>,
}

impl Access {
    pub fn in_pod() -> Result<Self> {
        let (Ok(host), Ok(port)) = (std::env::var("KUBERNETES_SERVICE_HOST"), std::env::var("KUBERNETES_SERVICE_PORT"))
        else {
            bail!("this is not a pod (KUBERNETES_SERVICE_HOST is not set), so give --kubeconfig");
        };
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let [ca, token] = ["ca.crt", "token"].map(|name| Path::new(SERVICE_ACCOUNT).join(name));
        Ok(Self {
            server: format!("https://{host}:{port}").parse()?,
            server_name: None,
            proxy: None,
            roots: Some(pem::read_certificates(&ca)?),
            credential: None,
            token: Some(Secret::new(files::read_text(&token)?.trim())),
            unsupported: None,
            files: vec![ca, token],
        })
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = files::read_text(path)?;
        Self::parse(&text, path).with_context(|| format!("kubeconfig {}", path.display()))
    }

    /// Paths inside the text are relative to the folder of `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self> {
        let [config] = &documents(text)?[..] else { bail!("it must hold exactly one document") };
        let current = field(config, "current-context").context("it has no current-context")?;
        let context = entry(config, "context", current)?;
        let cluster = entry(config, "cluster", field(context, "cluster").unwrap_or_default())?;
        let user = entry(config, "user", field(context, "user").unwrap_or_default())?;

        let mut sources = Sources { folder: path.parent().unwrap_or(Path::new("")), files: vec![path.to_owned()] };
        let roots = sources.load(cluster, "certificate-authority", pem::certificates)?;
        let certificates = sources.load(user, "client-certificate", pem::certificates)?;
        let credential = match (certificates, sources.load(user, "client-key", PrivateKey::from_pem)?) {
            (Some(certificates), Some(key)) => Some(Credential::new(certificates, key)?),
            (None, None) => None,
            _ => bail!("the user needs both a client-certificate and a client-key"),
        };
        let token = match field(user, "tokenFile") {
            Some(file) => Some(Secret::new(files::read_text(sources.locate(file))?.trim())),
            None => field(user, "token").map(Secret::new),
        };
        let unsupported = ["exec", "auth-provider", "username", "as"].into_iter().find(|key| !user[key].is_null());
        let insecure = (cluster["insecure-skip-tls-verify"] == true).then_some("insecure-skip-tls-verify");
        Ok(Self {
            server: field(cluster, "server").context("the cluster has no server")?.parse()?,
            server_name: field(cluster, "tls-server-name").map(str::to_owned),
            proxy: field(cluster, "proxy-url").map(Secret::new),
            roots,
            credential,
            token,
            unsupported: unsupported.or(insecure),
            files: sources.files,
        })
    }
}

struct Sources<'a> {
    folder: &'a Path,
    files: Vec<PathBuf>,
}

impl Sources<'_> {
    fn locate(&mut self, file: &str) -> &Path {
        self.files.push(self.folder.join(file));
        &self.files[self.files.len() - 1]
    }

    /// Reads `KEY-data`, or else the file that `KEY` names.
    fn load<T>(&mut self, section: &Value, key: &str, parse: fn(&[u8]) -> Result<T>) -> Result<Option<T>> {
        let inline_key = format!("{key}-data");
        if let Some(inline) = field(section, &inline_key) {
            return from_base64(inline).and_then(|bytes| parse(&Zeroizing::new(bytes))).context(inline_key).map(Some);
        }
        let Some(file) = field(section, key) else { return Ok(None) };
        let path = self.locate(file);
        parse(&files::read(path)?).with_context(|| path.display().to_string()).map(Some)
    }
}

fn field<'a>(section: &'a Value, key: &str) -> Option<&'a str> {
    section[key].as_str().filter(|text| !text.is_empty())
}

fn entry<'a>(config: &'a Value, kind: &str, name: &str) -> Result<&'a Value> {
    let mut named = items(&config[format!("{kind}s")]).iter().filter(|entry| entry["name"] == name);
    let found = named.next().with_context(|| format!("it has no {kind} named {name:?}"))?;
    ensure!(named.next().is_none(), "it has more than one {kind} named {name:?}");
    Ok(&found[kind])
}

/// The file from which kubelet asks for its first certificate.
pub fn bootstrap(server: &BaseUrl, roots: &[Certificate], token: &Token) -> Result<Secret> {
    let config = json!({
        "kind": "Config",
        "apiVersion": "v1",
        "preferences": {},
        "clusters": [{"name": "cluster", "cluster": {
            "server": server.to_string(),
            "certificate-authority-data": to_base64(pem::encode_certificates(roots)?),
        }}],
        "users": [{"name": "bootstrap-context", "user": {"token": token.whole().expose()}}],
        "contexts": [{"name": "bootstrap-context", "context": {"cluster": "cluster", "user": "bootstrap-context"}}],
        "current-context": "bootstrap-context",
    });
    Ok(Secret::new(format!("{config:#}\n")))
}
