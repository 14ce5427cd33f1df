//! The listener's TLS set: read from files or issued here, and renewed while the server runs.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use log::{info, warn};
use rustls::ServerConfig;
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;

use super::masters::Masters;
use super::{Config, Server, ServingSource};
use crate::base::time::rfc3339;
use crate::identity::{ClientCertificate, Naming};
use crate::kube::Api;
use crate::pki::{self, Authority, Certificate, Credential, HostName, PrivateKey, Purpose, pem};

pub const MAX_NAMES: usize = 100;
const ISSUED_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
const RETRY_ISSUING_AFTER: Duration = Duration::from_secs(60);

/// What a new connection is served with.
pub struct TlsSet {
    pub config: Arc<ServerConfig>,
    pub expires: SystemTime,
    /// When the last CA in the client bundle expires.
    pub client_ca_expires: Option<SystemTime>,
    common_name: Option<String>,
    public_key: Vec<u8>,
    host_names: Vec<HostName>,
}

/// Makes each next [`TlsSet`].
pub struct Serving {
    files: Files,
    masters: Arc<Masters>,
    issued: Option<Issued>,
}

/// The last good content of the files.
struct Files {
    own: Own,
    clients: Arc<dyn ClientCertVerifier>,
    client_ca_expires: Option<SystemTime>,
}

enum Own {
    Certificate(Credential),
    Authority(Authority),
}

struct Issued {
    for_masters: BTreeSet<HostName>,
    /// By the wall clock, as certificates go: a step in either direction renews too.
    keep_during: std::ops::Range<SystemTime>,
}

impl Serving {
    pub fn load(config: &Config, api: &Api) -> Result<(Self, TlsSet)> {
        let files = Files::read(config, api)?;
        // There is nothing better to serve, and it may be our own clock that is behind.
        if let Err(early) = files.check_started(config) {
            warn!("{early:#}");
        }
        let mut serving = Self { files, masters: Arc::default(), issued: None };
        let set = serving.build(config)?;
        Ok((serving, set))
    }

    pub fn follow_masters(&self, server: &Arc<Server>) -> Result<()> {
        if self.issued.is_some() { self.masters.follow(server) } else { Ok(()) }
    }

    pub fn reload(&mut self, server: &Server) -> Result<TlsSet> {
        let files = Files::read(&server.config, &server.api.get())?;
        files.check_started(&server.config)?;
        self.files = files;
        self.build(&server.config)
    }

    /// `None` while the certificate is from a file, or is still right.
    pub fn reissue_if_due(&mut self, config: &Config) -> Option<Result<TlsSet>> {
        let issued = self.issued.as_ref()?;
        let current = issued.keep_during.contains(&SystemTime::now()) && issued.for_masters == self.masters.addresses();
        (!current).then(|| self.build(config))
    }

    fn build(&mut self, config: &Config) -> Result<TlsSet> {
        let authority = match &self.files.own {
            Own::Certificate(credential) => return TlsSet::new(credential, &self.files),
            Own::Authority(authority) => authority,
        };
        let now = SystemTime::now();
        let issued = Issued { for_masters: self.masters.addresses(), keep_during: now..now + RETRY_ISSUING_AFTER };
        let issued = self.issued.insert(issued);
        let credential =
            issue(authority, config.serving.issue_for.as_deref().unwrap_or_default(), &issued.for_masters)?;
        let lifetime = credential.leaf.not_after().duration_since(now).unwrap_or_default();
        issued.keep_during = credential.leaf.not_before()..now + RETRY_ISSUING_AFTER.max(lifetime / 2);
        TlsSet::new(&credential, &self.files)
    }
}

/// Nothing that a client sends, such as its SNI or Host, has a way into these names.
fn issue(authority: &Authority, configured: &[HostName], masters: &BTreeSet<HostName>) -> Result<Credential> {
    let ca = authority.credential();
    ca.leaf.check_not_expired(SystemTime::now()).context("--tls-ca-cert")?;
    let mut names = configured.to_vec();
    names.extend(masters.iter().filter(|name| !configured.contains(name)).cloned());
    if names.len() > MAX_NAMES {
        warn!("the serving certificate takes only the first {MAX_NAMES} of {} names", names.len());
        names.truncate(MAX_NAMES);
    }
    let key = PrivateKey::generate()?;
    let leaf = authority.issue(crate::protocol::SERVER_COMMON_NAME, &key, &Purpose::Server(&names), ISSUED_LIFETIME)?;
    info!(
        "issued a serving certificate for [{}]",
        names.iter().map(HostName::to_string).collect::<Vec<_>>().join(", ")
    );
    let intermediates = ca.chain().filter(|certificate| !certificate.names_as_issuer(certificate));
    Ok(Credential { leaf, others: intermediates.cloned().collect(), key })
}

impl Files {
    fn check_started(&self, config: &Config) -> Result<()> {
        let Own::Certificate(credential) = &self.own else { return Ok(()) };
        let (start, now) = (credential.leaf.not_before(), SystemTime::now());
        let path = config.serving.certificate.display();
        ensure!(
            start <= now,
            "{path} is not valid until {}, and this machine's clock says {}",
            rfc3339(start),
            rfc3339(now)
        );
        Ok(())
    }

    fn read(config: &Config, api: &Api) -> Result<Self> {
        let ServingSource { certificate, key, issue_for } = &config.serving;
        let own = if issue_for.is_some() {
            let authority = Authority::new(Credential::read(certificate, key)?);
            let authority = authority.with_context(|| certificate.display().to_string())?;
            check_not_the_clusters(&authority.credential().leaf, certificate, api, "the server must not hold its key")?;
            Own::Authority(authority)
        } else {
            Own::Certificate(Credential::read_for_tls(certificate, key)?)
        };
        let Some(path) = &config.client_ca else {
            return Ok(Self { own, clients: WebPkiClientVerifier::no_client_auth(), client_ca_expires: None });
        };
        let authorities = pem::read_certificates(path)?;
        for authority in authorities.iter().filter(|_| config.sources[0].naming == Naming::ClientCertificate) {
            check_not_the_clusters(authority, path, api, "with x509, whoever it signs for could become any node")?;
        }
        let roots = pki::root_store(&authorities).with_context(|| path.display().to_string())?;
        // Probes and scrapers have no certificate. The routes that need one ask for it.
        let clients =
            WebPkiClientVerifier::builder_with_provider(roots.into(), pki::provider()).allow_unauthenticated();
        Ok(Self {
            own,
            clients: clients.build()?,
            client_ca_expires: authorities.iter().map(Certificate::not_after).max(),
        })
    }
}

fn check_not_the_clusters(authority: &Certificate, path: &Path, api: &Api, why: &str) -> Result<()> {
    ensure!(
        api.roots.iter().all(|root| root.public_key() != authority.public_key()),
        "{} holds the cluster's CA, and {why}; make a CA with `node-authorizer certs`",
        path.display()
    );
    Ok(())
}

impl TlsSet {
    fn new(credential: &Credential, files: &Files) -> Result<Self> {
        let mut config = ServerConfig::builder_with_provider(pki::provider_for_serving())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(files.clients.clone())
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(credential.certified_key())));
        // A node comes once, and a resumed session would outlive the CA that admitted it.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        let leaf = &credential.leaf;
        Ok(Self {
            config: config.into(),
            expires: leaf.not_after(),
            client_ca_expires: files.client_ca_expires,
            common_name: leaf.common_name(),
            public_key: leaf.public_key(),
            host_names: leaf.host_names(),
        })
    }

    /// `leaf` is the one certificate whose key the peer proved to hold.
    pub fn describe_client(&self, leaf: &[u8]) -> Option<ClientCertificate> {
        let leaf = Certificate::from_der(leaf).ok()?;
        let (common_name, public_key) = (leaf.common_name(), leaf.public_key());
        // Tools add localhost to every certificate, so sharing it means nothing.
        let is_ours = |name: &HostName| self.host_names.contains(name) && !name.is_loopback();
        let is_servers = public_key == self.public_key
            || (common_name.is_some() && common_name == self.common_name)
            || leaf.host_names().iter().any(is_ours);
        Some(ClientCertificate { common_name, key_hash: pki::sha256_hex(&public_key), is_servers })
    }
}
