//! URLs from configuration, and text that goes into them.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::Uri;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Percent-encodes all but RFC 3986's unreserved characters.
pub fn encode(text: &str) -> impl fmt::Display {
    utf8_percent_encode(text, RESERVED)
}

/// A query string or form body.
pub fn form(pairs: &[(&str, &str)]) -> String {
    let pairs = pairs.iter().map(|(name, value)| format!("{}={}", encode(name), encode(value)));
    pairs.collect::<Vec<_>>().join("&")
}

/// An `http` or `https` URL to which a path can be appended: no query, and no trailing slash.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BaseUrl {
    pub https: bool,
    /// An IPv6 address has no brackets here.
    pub host: String,
    port: u16,
    pub path: String,
}

impl BaseUrl {
    /// Demands TLS. Use it for peers that get a token or a proof from us.
    pub fn parse_https(text: &str) -> Result<Self> {
        let url: Self = text.parse()?;
        ensure!(url.https, "{url} must start with https://, because a token travels over it");
        Ok(url)
    }

    /// Demands TLS except on loopback. Use it for a service that gets our credentials or vouches for machines.
    pub fn parse_protected(text: &str) -> Result<Self> {
        let url: Self = text.parse()?;
        ensure!(url.https || url.is_loopback(), "{url} must start with https://, unless it is on loopback");
        Ok(url)
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.ip().is_some_and(|ip| ip.to_canonical().is_loopback())
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }

    /// The value of the `Host` header.
    pub fn authority(&self) -> String {
        let host = if self.host.contains(':') { format!("[{}]", self.host) } else { self.host.clone() };
        if self.port == default_port(self.https) { host } else { format!("{host}:{}", self.port) }
    }

    pub(super) fn origin_of(uri: &Uri) -> Result<Self> {
        let https = match uri.scheme_str().map(str::to_ascii_lowercase).as_deref() {
            Some("https") => true,
            Some("http") => false,
            _ => bail!("a URL must start with https:// or http://"),
        };
        let host = uri.host().unwrap_or_default().to_ascii_lowercase();
        let ipv6 = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')?.parse::<Ipv6Addr>().ok());
        let is_name =
            !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        ensure!(is_name || ipv6.is_some(), "the URL's host is neither a name nor an address");
        let host = ipv6.map_or(host, |address| address.to_string());
        Ok(Self { https, host, port: uri.port_u16().unwrap_or(default_port(https)), path: String::new() })
    }
}

fn default_port(https: bool) -> u16 {
    if https { 443 } else { 80 }
}

impl FromStr for BaseUrl {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        ensure!(!text.contains(['@', '?', '#']), "a URL here cannot have a user name, a query or a fragment");
        let uri: Uri = text.parse().with_context(|| format!("{text:?} is not a URL"))?;
        let origin = Self::origin_of(&uri).with_context(|| format!("{text:?}"))?;
        // The parser silently drops a port that is out of range, so we look for one ourselves.
        let has_port = uri.authority().is_some_and(|authority| Some(authority.as_str()) != uri.host());
        ensure!(!has_port || uri.port_u16().is_some_and(|port| port > 0), "{text:?} has an invalid port");
        Ok(Self { path: uri.path().trim_end_matches('/').to_owned(), ..origin })
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "http{}://{}{}", if self.https { "s" } else { "" }, self.authority(), self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_have_one_spelling() {
        for (text, url) in
            [(" HTTPS://Api.Example:443/ ", "https://api.example"), ("http://[::1]:81/a/", "http://[::1]:81/a")]
        {
            let parsed: BaseUrl = text.parse().unwrap();
            assert_eq!((parsed.to_string().as_str(), parsed), (url, url.parse().unwrap()));
        }
        for bad in [
            "api:6443",
            "ftp://a",
            "https://",
            "https://a:99999",
            "https://a:x",
            "https://[a:x]",
            "https://u:p@a",
            "https://a/?q",
            "https://a b",
        ] {
            assert!(bad.parse::<BaseUrl>().is_err(), "{bad}");
        }
    }
}
