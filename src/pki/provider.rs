//! Which algorithms TLS may use.

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256;
use rustls::crypto::ring::kx_group;

/// The one choice of cryptography. ring is small and starts at once; it has no post-quantum key
/// exchange, which tokens that live for minutes do not need.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        #[allow(deprecated, reason = "rustls deprecates it only for lacking post-quantum key exchange")]
        let mut provider = rustls::crypto::ring::default_provider();
        // The defaults prefer P-384 and SHA-384, and P-384 alone costs more than the rest of a join.
        provider.kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
        provider.cipher_suites.retain(|suite| *suite != TLS13_AES_128_GCM_SHA256);
        provider.cipher_suites.insert(0, TLS13_AES_128_GCM_SHA256);
        provider.into()
    });
    PROVIDER.clone()
}

/// Leaves out P-384. If it were offered, a rustls server would ask each client that knows it to repeat
/// its hello with it, which costs a round trip. X25519 and P-256 are as strong as our certificates,
/// and every TLS 1.3 client has one of them.
pub fn provider_for_serving() -> Arc<CryptoProvider> {
    CryptoProvider { kx_groups: vec![kx_group::X25519, kx_group::SECP256R1], ..CryptoProvider::clone(&provider()) }
        .into()
}
