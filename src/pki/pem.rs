//! PEM files as people have them.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use der::pem::LineEnding;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use zeroize::Zeroizing;

use super::Certificate;
use crate::base::files;

pub fn read_certificates(path: &Path) -> Result<Vec<Certificate>> {
    certificates(&files::read(path)?).with_context(|| path.display().to_string())
}

/// At least one certificate. A damaged one is an error, never skipped.
pub fn certificates(text: &[u8]) -> Result<Vec<Certificate>> {
    let found = CertificateDer::pem_slice_iter(&tidied(text))
        .zip(1..)
        .map(|(der, position)| {
            let parsed = der.map_err(damaged).and_then(|der| Certificate::from_der(&der));
            parsed.with_context(|| format!("certificate {position}"))
        })
        .collect::<Result<Vec<_>>>()?;
    ensure!(!found.is_empty(), "holds no PEM certificate (-----BEGIN CERTIFICATE-----)");
    Ok(found)
}

pub fn private_key(text: &[u8]) -> Result<PrivateKeyDer<'static>> {
    let has = |word: &[u8]| text.windows(word.len()).any(|window| window == word);
    if has(b"BEGIN ENCRYPTED") || has(b"4,ENCRYPTED") {
        bail!("the private key is encrypted; decrypt it with `openssl pkey`");
    }
    PrivateKeyDer::from_pem_slice(&tidied(text)).map_err(|error| match error {
        pem::Error::NoItemsFound => anyhow!("holds no PEM private key (PKCS#8, PKCS#1 or SEC1)"),
        error => damaged(error),
    })
}

pub fn encode(label: &str, der: &[u8]) -> Result<String> {
    der::pem::encode_string(label, LineEnding::LF, der).context("cannot encode PEM")
}

pub fn encode_certificates(certificates: &[Certificate]) -> Result<String> {
    certificates.iter().map(|certificate| encode("CERTIFICATE", certificate.der())).collect()
}

/// Puts each BEGIN and END marker at the start of a line. The parser would silently skip a block that was pasted with
/// indentation, or that `cat` has joined to a file with a byte-order mark or with no final line break.
fn tidied(text: &[u8]) -> Zeroizing<Vec<u8>> {
    const BEGIN: &[u8] = b"-----BEGIN ";
    // With this much room it is never moved, which would leave a copy of a key behind.
    let mut tidy = Zeroizing::new(Vec::with_capacity(2 * text.len() + 1));
    for line in text.split(|byte| matches!(byte, b'\n' | b'\r')) {
        let mut line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
        if line.starts_with(b"-----END ")
            && let Some(next_block) = line.windows(BEGIN.len()).position(|window| window == BEGIN)
        {
            tidy.extend_from_slice(&line[..next_block]);
            tidy.push(b'\n');
            line = &line[next_block..];
        }
        tidy.extend_from_slice(line);
        tidy.push(b'\n');
    }
    tidy
}

/// The parser's own errors quote the input, which may be a key.
fn damaged(error: pem::Error) -> anyhow::Error {
    match error {
        pem::Error::MissingSectionEnd { .. } => {
            anyhow!("a PEM block has no END line of its own; is the file cut short?")
        }
        _ => anyhow!("a PEM block is damaged"),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::pki::{Authority, PrivateKey};

    #[test]
    fn every_way_to_join_two_files_gives_both_certificates() {
        let key = PrivateKey::generate().unwrap();
        let both = ["a", "b"].map(|name| Authority::self_signed(name, &key, Duration::from_secs(60)).unwrap());
        let [first, second] = both.each_ref().map(|it| encode("CERTIFICATE", it.der()).unwrap());
        for joint in ["\n", "", " ", "\r\n\r\n", "\u{feff}", "\n\u{feff}", "\n  "] {
            let joined = format!("{}{joint}{second}", first.trim_end());
            assert_eq!(certificates(joined.as_bytes()).unwrap(), both, "{joint:?}");
        }
    }
}
