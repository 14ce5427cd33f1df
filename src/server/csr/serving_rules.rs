//! Which names and addresses a node may have in its serving certificate. Nothing here does I/O.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;

use super::decision::{has_kubelets_usages, request_for};
use crate::base::text::excerpt;
use crate::kube::objects::CsrSpec;
use crate::pki::HostName;
use crate::protocol::{NodeName, Reason, Refusal};

const MAX_NAMES: usize = 64;

/// What others say about the node that sent the CSR. A node's own word proves nothing.
pub struct Vouched<'a> {
    pub name: &'a NodeName,
    pub is_master: bool,
    /// What its cloud reports now. `None` for a machine that is in no cloud of ours.
    pub by_cloud: Option<&'a [HostName]>,
    /// The addresses on its line in the machines file.
    pub by_line: &'a [IpAddr],
    /// The networks of `--node-network`. A node may claim an unused address in them, but only if it is in no cloud and
    /// has no addresses in the machines file.
    pub networks: &'a [IpNet],
    /// Finds another node that has this address, on its Node object or on its line in the machines file.
    pub other_owner: &'a dyn Fn(IpAddr) -> Option<NodeName>,
    /// The names in the API server's certificate.
    pub api_server: &'a [HostName],
    /// Whether a master has this name or address. The server sees the certificate of only one API server, so this check
    /// protects the names of the API servers on the other masters.
    pub belongs_to_a_master: &'a dyn Fn(&HostName) -> bool,
}

/// The node that made the CSR, if a node did.
pub fn requester(csr: &CsrSpec) -> Option<NodeName> {
    let text =
        csr.username.strip_prefix("system:node:").filter(|_| csr.groups.iter().any(|it| it == "system:nodes"))?;
    text.parse().ok().filter(|name: &NodeName| name.as_str() == text)
}

/// Checks that the CSR is exactly what this node's kubelet would send, and returns the names that it asks for.
pub fn check_request(csr: &CsrSpec, name: &NodeName) -> Result<Vec<HostName>> {
    let names = request_for(csr, name, "its sender's certificate")?.only_host_names().context("its extensions")?;
    ensure!(has_kubelets_usages(csr, "server auth"), "its usages are not those of a kubelet's serving certificate");
    ensure!((1..=MAX_NAMES).contains(&names.len()), "it must ask for 1 to {MAX_NAMES} names and addresses");
    Ok(names)
}

pub fn check_names(asked: &[HostName], vouched: &Vouched) -> Result<(), Refusal> {
    for host in asked {
        let shown = excerpt(&host.to_string());
        let is_the_api_servers =
            vouched.api_server.iter().any(|own| covers(own, host)) || (vouched.belongs_to_a_master)(host);
        if is_the_api_servers && !vouched.is_master {
            return Err(Reason::UnprovenName.because(format!(
                "{shown} belongs to the API server or a master, which a worker could pose as; give the node another \
                 name or address"
            )));
        }
        if let Some(remedy) = remedy_for(host, vouched) {
            return Err(Reason::UnprovenName.because(format!("nothing shows that {shown} is this node's; {remedy}")));
        }
    }
    Ok(())
}

/// Says what would show that this name or address is the node's. Returns `None` if that is shown already.
fn remedy_for(host: &HostName, vouched: &Vouched) -> Option<String> {
    let Vouched { name, by_cloud, by_line, networks, other_owner, .. } = vouched;
    let add_it = || format!("add it to the enrolment line of {name} in the machines file");
    match host {
        _ if by_cloud.is_some_and(|reported| reported.contains(host)) => None,
        HostName::Dns(dns) if dns == name.as_str() => None,
        HostName::Dns(_) => Some("a DNS name must be the node's name, or one that its cloud reports".to_owned()),
        HostName::Ip(address) if by_line.contains(address) => None,
        HostName::Ip(_) if by_cloud.is_some() => Some(format!("its cloud does not report it, so {}", add_it())),
        HostName::Ip(_) if !by_line.is_empty() => Some(add_it()),
        HostName::Ip(address) if !networks.iter().any(|network| network.contains(address)) => {
            Some(format!("{}, or its network to --node-network", add_it()))
        }
        HostName::Ip(address) => other_owner(*address).map(|other| format!("{other} has it too, so {}", add_it())),
    }
}

/// Whether `own`, a name in the API server's certificate that may be a wildcard, matches the name that is `asked` for.
fn covers(own: &HostName, asked: &HostName) -> bool {
    // Some clients compare an address with DNS names too, and some ignore a final dot.
    let text = |host: &HostName| match host {
        HostName::Ip(address) => address.to_canonical().to_string(),
        HostName::Dns(name) => name.trim_end_matches('.').to_owned(),
    };
    let (own, asked) = (text(own), text(asked));
    let matches_as_wildcard = match (own.strip_prefix("*."), asked.split_once('.')) {
        (Some(own_domain), Some((_, asked_domain))) => own_domain == asked_domain,
        _ => false,
    };
    own == asked || matches_as_wildcard
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(text: &str) -> Vec<HostName> {
        let host = |word: &str| word.parse().map_or(HostName::Dns(word.to_owned()), HostName::Ip);
        text.split_whitespace().map(host).collect()
    }

    #[test]
    fn every_name_needs_somebody_other_than_the_node_to_vouch_for_it() {
        // The node's name, what it asks for, its cloud's report, its line, whether it is a master, and the complaint.
        for (name, asked, cloud, line, is_master, expected) in [
            ("a", "a 192.0.2.5 2001:db8::5", None, "", false, ""),
            ("a", "a.example", None, "", false, "a DNS name must be"),
            ("a", "*.a", None, "", false, "a DNS name must be"),
            ("a", "198.51.100.5", None, "", false, "--node-network"),
            ("a", "192.0.2.66", None, "", false, "other has it too"),
            ("a", "198.51.100.5 192.0.2.66", None, "198.51.100.5 192.0.2.66", false, ""),
            ("a", "192.0.2.5", None, "192.0.2.6", false, "add it to the enrolment line of a"),
            ("a", "a a.cloud 203.0.113.5", Some("a.cloud 203.0.113.5"), "", false, ""),
            ("a", "192.0.2.5", Some("203.0.113.5"), "", false, "its cloud does not report it"),
            ("a", "192.0.2.5", Some(""), "", false, "its cloud does not report it"),
            ("a", "192.0.2.5", Some("203.0.113.5"), "192.0.2.5", false, ""),
            ("a", "192.0.2.1", None, "192.0.2.1", false, "belongs to the API server"),
            ("a", "192.0.2.2", Some("192.0.2.2"), "", false, "belongs to the API server"),
            ("kubernetes", "kubernetes", None, "", false, "belongs to the API server"),
            ("192.0.2.1", "x", None, "", false, "a DNS name must be"),
            ("a.api.example", "a.api.example", None, "", false, "belongs to the API server"),
            ("a.b.api.example", "a.b.api.example", None, "", false, ""),
            ("m", "m 192.0.2.1", None, "", true, ""),
            ("m", "kubernetes", None, "", true, "a DNS name must be"),
        ] {
            let by_line: Vec<IpAddr> = line.split_whitespace().map(|word| word.parse().unwrap()).collect();
            let by_cloud = cloud.map(hosts);
            let vouched = Vouched {
                name: &name.parse().unwrap(),
                is_master,
                by_cloud: by_cloud.as_deref(),
                by_line: &by_line,
                networks: &["192.0.2.0/24".parse().unwrap(), "2001:db8::/64".parse().unwrap()],
                other_owner: &|address| (address == IpAddr::from([192, 0, 2, 66])).then(|| "other".parse().unwrap()),
                api_server: &hosts("kubernetes *.api.example 192.0.2.1"),
                belongs_to_a_master: &|host| *host == HostName::Ip([192, 0, 2, 2].into()),
            };
            let complaint =
                check_names(&hosts(asked), &vouched).err().map(|refusal| refusal.detail).unwrap_or_default();
            assert!(
                complaint.contains(expected) && complaint.is_empty() == expected.is_empty(),
                "{asked}: {complaint}"
            );
        }
    }

    #[test]
    fn an_address_written_as_a_dns_name_is_still_the_api_servers() {
        assert!(covers(&HostName::Ip([192, 0, 2, 1].into()), &HostName::Dns("192.0.2.1".to_owned())));
    }

    #[test]
    fn only_a_node_itself_can_ask() {
        for (user, group, expected) in [
            ("system:node:a", "system:nodes", true),
            ("system:node:a", "system:masters", false),
            ("system:node:A", "system:nodes", false),
            ("admin", "system:nodes", false),
        ] {
            let csr = CsrSpec { username: user.to_owned(), groups: vec![group.to_owned()], ..Default::default() };
            assert_eq!(requester(&csr).is_some(), expected, "{user} {group}");
        }
    }
}
