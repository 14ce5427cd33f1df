//! Signature Version 4, in its header form.

use std::collections::BTreeMap;
use std::time::SystemTime;

use ring::hmac::{self, HMAC_SHA256, Key};
use zeroize::Zeroizing;

use crate::base::secret::Secret;
use crate::base::time::rfc3339;
use crate::net::encode;
use crate::pki::sha256_hex;

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
pub const DATE_HEADER: &str = "X-Amz-Date";
pub const TOKEN_HEADER: &str = "X-Amz-Security-Token";

/// All that a signature covers. Our requests have their parameters in the body, so the query is always empty.
pub struct Request<'a> {
    pub service: &'a str,
    pub region: &'a str,
    pub method: &'a str,
    /// The path as it is sent.
    pub path: &'a str,
    /// Each name once, with `Host` and [`DATE_HEADER`] among them.
    pub headers: Vec<(&'a str, &'a str)>,
    pub body: &'a [u8],
}

/// `20150830T123600Z`, the value of [`DATE_HEADER`].
pub fn timestamp(time: SystemTime) -> String {
    rfc3339(time).replace(['-', ':'], "")
}

impl Request<'_> {
    pub fn signature(&self, secret_key: &Secret) -> String {
        let scope = self.scope();
        let mut key = Key::new(HMAC_SHA256, Zeroizing::new(format!("AWS4{}", secret_key.expose())).as_bytes());
        for part in scope.split('/') {
            key = Key::new(HMAC_SHA256, hmac::sign(&key, part.as_bytes()).as_ref());
        }
        let digest = sha256_hex(self.canonical().as_bytes());
        hex::encode(hmac::sign(&key, format!("{ALGORITHM}\n{}\n{scope}\n{digest}", self.date()).as_bytes()))
    }

    /// The `Authorization` header, which tells AWS that the signature must cover each of `headers`.
    pub fn authorization(&self, access_key_id: &str, signature: &str) -> String {
        let (scope, names) = (self.scope(), self.header_names());
        format!("{ALGORITHM} Credential={access_key_id}/{scope}, SignedHeaders={names}, Signature={signature}")
    }

    fn canonical(&self) -> Zeroizing<String> {
        let path = self.path.split('/').map(|segment| encode(segment).to_string()).collect::<Vec<_>>().join("/");
        let headers: String =
            self.canonical_headers().iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
        let (method, names, body) = (self.method, self.header_names(), sha256_hex(self.body));
        Zeroizing::new(format!("{method}\n{path}\n\n{headers}\n{names}\n{body}"))
    }

    fn canonical_headers(&self) -> BTreeMap<String, String> {
        let squeezed = |value: &str| value.split_ascii_whitespace().collect::<Vec<_>>().join(" ");
        self.headers.iter().map(|(name, value)| (name.to_ascii_lowercase(), squeezed(value))).collect()
    }

    fn header_names(&self) -> String {
        self.canonical_headers().into_keys().collect::<Vec<_>>().join(";")
    }

    fn date(&self) -> &str {
        self.headers.iter().find(|(name, _)| name.eq_ignore_ascii_case(DATE_HEADER)).map_or("", |(_, value)| value)
    }

    fn scope(&self) -> String {
        format!("{}/{}/{}/aws4_request", self.date().get(..8).unwrap_or_default(), self.region, self.service)
    }
}
