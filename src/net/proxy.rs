//! Which proxy a URL goes through, by Go's rules, which Kubernetes operators know.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, anyhow};
use ipnet::IpNet;
use ureq::{Proxy, ProxyProtocol};

use super::url::BaseUrl;

#[derive(Clone, Default)]
pub struct ProxyRules {
    http: String,
    https: String,
    exempt: String,
}

impl ProxyRules {
    pub fn from_environment() -> Self {
        let variable = |name: &str| {
            let names = [name.to_owned(), name.to_ascii_lowercase()];
            names.iter().filter_map(|name| std::env::var(name).ok()).find(|value| !value.is_empty()).unwrap_or_default()
        };
        Self { http: variable("HTTP_PROXY"), https: variable("HTTPS_PROXY"), exempt: variable("NO_PROXY") }
    }

    pub fn proxy_for(&self, url: &BaseUrl) -> Result<Option<Proxy>> {
        let (name, value) = if url.https { ("HTTPS_PROXY", &self.https) } else { ("HTTP_PROXY", &self.http) };
        if value.is_empty() || url.is_loopback() || self.exempt.split(',').any(|entry| exempts(entry, url)) {
            return Ok(None);
        }
        parse(name, value).map(Some)
    }
}

/// The value may hold a password, so errors show only its name.
pub(super) fn parse(name: &str, value: &str) -> Result<Proxy> {
    let value = value.trim();
    let url = if value.contains("://") { value.to_owned() } else { format!("http://{value}") };
    Proxy::new(&url)
        .ok()
        .filter(|proxy| matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https))
        .ok_or_else(|| anyhow!("{name} is not the address of an HTTP or HTTPS proxy"))
}

fn exempts(entry: &str, url: &BaseUrl) -> bool {
    let entry = entry.trim().to_ascii_lowercase();
    let ip = url.ip().map(|ip| ip.to_canonical());
    if entry == "*" {
        return true;
    }
    if let Ok(network) = entry.parse::<IpNet>() {
        return ip.is_some_and(|ip| network.contains(&ip));
    }
    if let Ok(address) = entry.parse::<IpAddr>() {
        return ip == Some(address.to_canonical());
    }
    if let Ok(socket) = entry.parse::<SocketAddr>() {
        return ip == Some(socket.ip().to_canonical()) && socket.port() == url.port();
    }
    let (domain, port) = entry.split_once(':').unwrap_or((&entry, ""));
    let domain = domain.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(domain);
    // `.example.com` means its subdomains; `example.com` means itself too.
    let in_domain = url
        .host
        .strip_suffix(domain)
        .is_some_and(|start| domain.starts_with('.') || start.is_empty() || start.ends_with('.'));
    ip.is_none() && !domain.is_empty() && in_domain && (port.is_empty() || port == url.port().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxied(exempt: &str, url: &str) -> bool {
        let rules = ProxyRules { https: "proxy:3128".into(), exempt: exempt.into(), ..Default::default() };
        rules.proxy_for(&url.parse().unwrap()).unwrap().is_some()
    }

    #[test]
    fn no_proxy_follows_go() {
        for (exempt, url, expected) in [
            ("", "https://a.example", true),
            ("", "http://a.example", false),
            ("", "https://localhost", false),
            ("", "https://127.1.2.3", false),
            ("", "https://[::1]", false),
            ("*", "https://a.example", false),
            ("x, Example", "https://a.example", false),
            ("example", "https://example", false),
            ("example", "https://anexample", true),
            (".example", "https://example", true),
            ("*.example", "https://a.b.example", false),
            ("example:444", "https://example", true),
            ("example:443", "https://example", false),
            ("192.0.2.0/24", "https://192.0.2.9", false),
            ("192.0.2.0/25", "https://192.0.2.200", true),
            ("2.9", "https://192.0.2.9", true),
            ("2001:db8::/32", "https://[2001:db8::1]", false),
            ("[2001:db8::1]:1", "https://[2001:db8::1]", true),
            ("192.0.2.9", "https://192.0.2.9:1", false),
            (",,", "https://a.example", true),
        ] {
            assert_eq!(proxied(exempt, url), expected, "{exempt} {url}");
        }
    }

    #[test]
    fn a_bad_proxy_is_named_without_its_password() {
        assert_eq!(parse("P", "proxy:3128").unwrap().port(), 3128);
        assert_eq!(
            parse("P", "socks5://u:hunter2@h").unwrap_err().to_string(),
            "P is not the address of an HTTP or HTTPS proxy"
        );
    }
}
