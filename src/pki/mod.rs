//! Certificates, keys and signatures.

mod certificate;
pub mod cms;
mod credential;
mod issue;
pub mod pem;
mod request;
mod tls_error;

use std::sync::{Arc, LazyLock};

use ring::digest::{SHA256, digest};
use rustls::crypto::CryptoProvider;

pub use certificate::{Certificate, HostName};
pub use credential::{Credential, PrivateKey};
pub use issue::{Authority, Purpose};
pub use request::CertificateRequest;
pub use tls_error::{ClockBehind, explain_to_client, explain_to_server};

/// The one choice of cryptography. ring is small and starts at once; it has no post-quantum key
/// exchange, which tokens that live for minutes do not need.
#[allow(deprecated)]
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| rustls::crypto::ring::default_provider().into());
    PROVIDER.clone()
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

/// A CA that cannot be used is an error, never skipped.
pub fn root_store(authorities: &[Certificate]) -> anyhow::Result<rustls::RootCertStore> {
    let mut roots = rustls::RootCertStore::empty();
    for (authority, position) in authorities.iter().zip(1..) {
        roots
            .add(authority.der().clone())
            .map_err(|error| anyhow::anyhow!("certificate {position} is unusable: {error}"))?;
    }
    Ok(roots)
}
