//! Certificates, keys and signatures.

mod certificate;
pub mod cms;
mod credential;
mod issue;
pub mod pem;
mod provider;
mod request;
mod signature;
mod tls_error;

use ring::digest::{SHA256, digest};

pub use certificate::{CaPin, Certificate, HostName};
pub use credential::{Credential, PrivateKey};
pub use issue::{Authority, Purpose};
pub use provider::{provider, provider_for_serving};
pub use request::CertificateRequest;
pub use tls_error::{ClockBehind, explain_to_client, explain_to_server};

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
