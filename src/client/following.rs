//! Decides which address and CAs kubelet is to use, and whether its certificate is still good there.
//! The callers supply the questions to the API server.
//!
//! A node applies what has changed since the server last spoke, so that what an operator set on it stays.

use anyhow::{Result, anyhow};

use super::api_server::ApiAnswer;
use super::cluster::{Cluster, apply_changes, have_one_in_common};
use super::record::ClusterRecord;
use crate::net::BaseUrl;
use crate::pki::{CaPin, Certificate};

/// What a node knows of its cluster before it asks.
#[derive(Default)]
pub struct Known {
    /// From kubelet's kubeconfig, or else from the last run.
    pub own: Option<Cluster>,
    /// What the server has published, as far as the node has applied it.
    pub published: Option<Cluster>,
    /// An operator's address that an earlier run had to leave, because it did not answer.
    pub suspended_address: Option<BaseUrl>,
    /// The CAs that the node has, or `None` if it has never joined.
    pub authorities: Option<Vec<CaPin>>,
}

/// What a server says of the cluster.
pub struct Announcement {
    pub cluster: Cluster,
    /// The cluster CAs that the server's certificate names. Whoever issued that certificate has vouched for them.
    pub vouched_for: Vec<CaPin>,
}

pub struct Following<'a> {
    known: &'a Known,
    /// What the server publishes now, less the CAs that it may not introduce. `None` if that leaves nothing.
    announced: Option<Cluster>,
    /// The node's own `--kubeapi-ca`, which wins over everything.
    pinned: Option<Vec<Certificate>>,
    /// Why the node does not take some of the server's CAs.
    pub refusal: Option<String>,
}

pub struct Destination {
    /// Its `own` cluster goes into kubelet's files.
    pub record: ClusterRecord,
    /// That cluster at the address that answered. Kubelet's own may be a load balancer that has yet to start.
    pub reached: Cluster,
}

/// The API server at this address rejects kubelet's certificate.
#[derive(Debug, PartialEq)]
pub struct Rejected(pub Cluster);

/// The two things that the decisions need to know of kubelet's certificate.
pub trait CertificateCheck {
    /// Whether only an API server can tell if the certificate is good under these CAs.
    fn is_in_doubt(&self, authorities: &[Certificate]) -> bool;

    /// Presents the certificate to the API server of this cluster.
    fn present(&mut self, cluster: &Cluster, are_others_left: bool) -> ApiAnswer;
}

/// A certificate that is not in doubt under the `authorities` is good without a call. One that is in doubt is good
/// unless the API server rejects it, because some clusters sign clients with another CA, and our clock may be wrong.
pub fn check_certificate(
    cluster: &Cluster,
    authorities: &[Certificate],
    certificate: &mut dyn CertificateCheck,
) -> Result<(), Rejected> {
    if certificate.is_in_doubt(authorities) && matches!(certificate.present(cluster, false), ApiAnswer::Rejected) {
        return Err(Rejected(cluster.clone()));
    }
    Ok(())
}

impl Destination {
    /// For a node that does not follow the server.
    pub fn fixed(cluster: Cluster) -> Self {
        let record = ClusterRecord { own: cluster.clone(), published: None, operators_address: None };
        Self { record, reached: cluster }
    }
}

impl Known {
    /// For a node that stays with its `own` cluster without having asked anybody.
    pub fn unchanged(&self, own: &Cluster) -> Destination {
        let (published, operators_address) = (self.published.clone(), self.suspended_address.clone());
        Destination { record: ClusterRecord { own: own.clone(), published, operators_address }, reached: own.clone() }
    }

    /// The address that an operator has set on this node, whether kubelet uses it now or not.
    fn operators_address(&self) -> Option<&BaseUrl> {
        let own = self.own.as_ref()?;
        let is_from_the_server = self.published.as_ref().is_some_and(|published| published.url == own.url);
        if is_from_the_server { self.suspended_address.as_ref() } else { Some(&own.url) }
    }
}

impl<'a> Following<'a> {
    pub fn new(known: &'a Known, announcement: Option<Announcement>, pinned: Option<Vec<Certificate>>) -> Self {
        let Some(Announcement { cluster: Cluster { url, roots }, vouched_for }) = announcement else {
            return Self { known, announced: None, pinned, refusal: None };
        };
        let may_take = |root: &Certificate| match &known.authorities {
            Some(held) => held.contains(&root.pin()) || vouched_for.contains(&root.pin()),
            None => vouched_for.is_empty() || vouched_for.contains(&root.pin()),
        };
        let (roots, refused) = match pinned.clone() {
            Some(pinned) => (pinned, Vec::new()),
            None => roots.into_iter().partition(may_take),
        };
        let announced = (!roots.is_empty()).then_some(Cluster { url, roots });
        Self { known, announced, pinned, refusal: explain_refusal(&refused) }
    }

    /// A joined node leaves its `own` address and CAs only if an API server answers under the new ones.
    pub fn for_a_certificate(
        &self,
        own: &Cluster,
        certificate: &mut dyn CertificateCheck,
    ) -> Result<Destination, Rejected> {
        let authorities = &self.announced.as_ref().unwrap_or(own).roots;
        // A candidate that would change nothing for kubelet needs no answer. But if the certificate is in doubt, the
        // server's address may be the only one that can give an answer while a load balancer on loopback is down.
        let needs_an_answer = certificate.is_in_doubt(authorities);
        let is_needless =
            |candidate: &Cluster| candidate == own || (self.for_kubelet(candidate) == *own && !needs_an_answer);
        let mut candidates = self.candidates();
        while candidates.last().is_some_and(is_needless) {
            candidates.pop();
        }
        for candidate in &candidates {
            match certificate.present(candidate, true) {
                ApiAnswer::Accepted => return Ok(self.settle_on(candidate)),
                ApiAnswer::Rejected => return Err(Rejected(candidate.clone())),
                ApiAnswer::Inconclusive(_) => {}
            }
        }
        check_certificate(own, authorities, certificate)?;
        Ok(self.settle_on(own))
    }

    /// Gives the first cluster that `reach` succeeds for, with its result. `reach` is also told whether others are
    /// left to try. The error is that of the first choice.
    pub fn for_a_token<T>(&self, reach: &dyn Fn(&Cluster, bool) -> Result<T>) -> Result<(Destination, T)> {
        let mut first_error = self.refusal.clone().map(anyhow::Error::msg);
        // A server whose every CA we refuse belongs to another cluster, and its token would be of no use.
        let is_another_cluster = self.announced.is_none() && self.refusal.is_some();
        let candidates = if is_another_cluster { Vec::new() } else { self.candidates() };
        for (position, candidate) in candidates.iter().enumerate() {
            match reach(candidate, position + 1 < candidates.len()) {
                Ok(reached) => return Ok((self.settle_on(candidate), reached)),
                Err(error) => first_error = first_error.or(Some(error.context("the API server does not answer"))),
            }
        }
        Err(first_error.unwrap_or_else(|| anyhow!("this node knows of no cluster")))
    }

    /// What to try, best first. Every address gets the new CAs, so that a node which can reach only one learns them.
    fn candidates(&self) -> Vec<Cluster> {
        let Some(own) = &self.known.own else { return self.announced.iter().cloned().collect() };
        let mut candidates = Vec::new();
        for roots in self.bundles(own) {
            for url in self.addresses(own) {
                candidates.push(Cluster { url: url.clone(), roots: roots.clone() });
            }
        }
        candidates
    }

    /// The operator's address comes before the server's, and the server's before one that it published earlier.
    fn addresses(&self, own: &'a Cluster) -> Vec<&BaseUrl> {
        let announced = self.announced.as_ref().map(|announced| &announced.url);
        let mut addresses = Vec::new();
        for address in [self.known.operators_address(), announced, Some(&own.url)].into_iter().flatten() {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
        }
        addresses
    }

    fn bundles(&self, own: &Cluster) -> Vec<Vec<Certificate>> {
        if let Some(pinned) = &self.pinned {
            return vec![pinned.clone()];
        }
        let Some(announced) = &self.announced else { return vec![own.roots.clone()] };
        let before = self.known.published.as_ref().map_or(&[][..], |published| &published.roots);
        let changed = apply_changes(&own.roots, before, &announced.roots);
        let mut bundles = vec![changed.clone()];
        // A kubeconfig from an old backup may have none of the server's CAs. Adding them is the last resort.
        if !have_one_in_common(&changed, &announced.roots) {
            bundles.push(apply_changes(&changed, &[], &announced.roots));
        }
        bundles.retain(|roots| !roots.is_empty());
        bundles
    }

    /// An operator's loopback address always stays, because its load balancer may be a pod that kubelet starts.
    fn for_kubelet(&self, reached: &Cluster) -> Cluster {
        let stays = self.known.operators_address().filter(|address| address.is_loopback());
        Cluster { url: stays.unwrap_or(&reached.url).clone(), roots: reached.roots.clone() }
    }

    fn settle_on(&self, reached: &Cluster) -> Destination {
        let own = self.for_kubelet(reached);
        let operators_address = self.known.operators_address().filter(|address| **address != own.url).cloned();
        let published = self.announcement_to_remember(&own).or_else(|| self.known.published.clone());
        Destination { record: ClusterRecord { own, published, operators_address }, reached: reached.clone() }
    }

    /// The server's announcement as it is to be remembered, now that kubelet uses `own`. The next run applies what
    /// differs from it, so it must not hold a change that failed: it is `None` if kubelet did not get the announced
    /// CAs, and it keeps the earlier address for as long as kubelet still uses that.
    fn announcement_to_remember(&self, own: &Cluster) -> Option<Cluster> {
        let announced = self.announced.as_ref()?;
        if !self.candidates().iter().any(|candidate| candidate.has_exactly(&own.roots)) {
            return None;
        }
        let still_in_use = self.known.published.as_ref().filter(|before| before.url == own.url);
        Some(Cluster { url: still_in_use.unwrap_or(announced).url.clone(), roots: announced.roots.clone() })
    }
}

fn explain_refusal(refused: &[Certificate]) -> Option<String> {
    let pins: Vec<_> = refused.iter().map(|root| root.pin().to_string()).collect();
    (!pins.is_empty()).then(|| {
        format!(
            "refusing the cluster CA {}, because the server's certificate does not name it; if it is yours, run \
             `node-authorizer install`, or `node-authorizer certs --cluster-ca` for a server that you set up",
            pins.join(" and ")
        )
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use anyhow::ensure;

    use super::*;
    use crate::client::kubelet::Pair;
    use crate::pki::{Authority, Credential, PrivateKey, Purpose};

    const DAY: Duration = Duration::from_secs(86400);

    /// Two CAs with one name, `A` and `B`, and a certificate from `A`.
    struct World {
        authorities: [Authority; 2],
        pair: Pair,
    }

    impl World {
        fn new() -> Self {
            let authorities = [(); 2].map(|()| {
                let key = PrivateKey::generate().unwrap();
                let certificate = Authority::self_signed("kubernetes", &key, DAY).unwrap();
                Authority::new(Credential::new(vec![certificate], key).unwrap()).unwrap()
            });
            let key = PrivateKey::generate().unwrap();
            let leaf = authorities[0].issue("system:node:n", &key, &Purpose::Client, DAY).unwrap();
            Self { authorities, pair: Pair { chain: vec![leaf], credential: None } }
        }

        /// From a host and a bundle, such as `old/AB`. An empty text is no cluster.
        fn cluster(&self, text: &str) -> Option<Cluster> {
            let (host, bundle) = text.split_once('/')?;
            let root = |letter| self.authorities[usize::from(letter == 'B')].credential().leaf.clone();
            Some(Cluster { url: format!("https://{host}").parse().unwrap(), roots: bundle.chars().map(root).collect() })
        }

        fn is_among(&self, cluster: &Cluster, list: &str) -> bool {
            list.split_whitespace().any(|text| self.cluster(text).as_ref() == Some(cluster))
        }

        fn known(&self, own: &str, published: &str) -> Known {
            let own = self.cluster(own);
            Known {
                authorities: own.as_ref().map(Cluster::pins),
                own,
                published: self.cluster(published),
                suspended_address: None,
            }
        }

        fn answer(&self, told: &str, named: &str) -> Option<Announcement> {
            let vouched_for = self.cluster(&format!("any/{named}"))?.pins();
            Some(Announcement { cluster: self.cluster(told)?, vouched_for })
        }
    }

    /// The API servers that accept and reject the world's certificate. All others are down.
    struct ApiServers<'a> {
        world: &'a World,
        accepting: &'a str,
        rejecting: &'a str,
        calls: usize,
    }

    impl CertificateCheck for ApiServers<'_> {
        fn is_in_doubt(&self, authorities: &[Certificate]) -> bool {
            !self.world.pair.is_from(authorities)
        }

        fn present(&mut self, cluster: &Cluster, _: bool) -> ApiAnswer {
            self.calls += 1;
            match (self.world.is_among(cluster, self.accepting), self.world.is_among(cluster, self.rejecting)) {
                (true, _) => ApiAnswer::Accepted,
                (_, true) => ApiAnswer::Rejected,
                _ => ApiAnswer::Inconclusive(anyhow!("down")),
            }
        }
    }

    #[test]
    fn an_operators_address_comes_back_once_it_answers_again() {
        let world = World::new();
        let mut known = world.known("lb/A", "old/A");
        // One run after another: what the server publishes, what answers, and what kubelet then uses.
        for case @ (told, accepting, expected) in [
            ("old/A", "old/A", "old/A"),
            ("old/A", "old/A", "old/A"),
            ("new/A", "new/A", "new/A"),
            ("", "", "new/A"),
            ("", "lb/A new/A", "lb/A"),
            ("new/A", "lb/A new/A", "lb/A"),
        ] {
            let mut api_servers = ApiServers { world: &world, accepting, rejecting: "", calls: 0 };
            let following = Following::new(&known, world.answer(told, "A"), None);
            let record = following.for_a_certificate(known.own.as_ref().unwrap(), &mut api_servers).unwrap().record;
            assert!(Some(&record.own) == world.cluster(expected).as_ref(), "{case:?}");
            let ClusterRecord { own, published, operators_address } = record;
            known = Known { own: Some(own), published, suspended_address: operators_address, ..known };
        }
    }

    #[test]
    fn a_joined_node_applies_what_has_changed_and_only_on_an_answer() {
        let world = World::new();
        // The node's cluster, what was and what is published, where its certificate is accepted and rejected, what
        // it then uses (or `!` and where it must join afresh), what it notes as published, and the calls made.
        for case @ (own, before, told, accepting, rejecting, expected, noted, calls) in [
            ("old/A", "old/A", "old/A", "", "old/A", "old/A", "old/A", 0),
            ("old/A", "old/A", "", "", "old/A", "old/A", "old/A", 0),
            ("old/AB", "", "old/BA", "", "", "old/AB", "old/AB", 0),
            ("old/B", "old/B", "old/B", "old/B", "", "old/B", "old/B", 1),
            ("old/B", "old/B", "old/B", "", "", "old/B", "old/B", 1),
            ("old/B", "old/B", "old/B", "", "old/B", "!old/B", "", 1),
            ("old/A", "old/A", "old/AB", "old/AB", "", "old/AB", "old/AB", 1),
            ("old/A", "old/A", "old/AB", "", "", "old/A", "old/A", 1),
            ("old/A", "old/A", "old/B", "old/B", "", "old/B", "old/B", 1),
            ("old/A", "old/A", "old/B", "", "old/B", "!old/B", "", 1),
            ("old/A", "old/A", "new/A", "new/A old/A", "", "new/A", "new/A", 1),
            ("old/A", "old/A", "new/A", "old/A", "", "old/A", "old/A", 1),
            ("old/A", "old/A", "new/B", "old/A", "new/B", "!new/B", "", 1),
            ("old/A", "old/A", "new/AB", "old/AB", "", "old/AB", "old/AB", 2),
            ("old/A", "old/A", "new/B", "", "old/B", "!old/B", "", 2),
            ("old/A", "old/A", "new/B", "old/A", "", "old/A", "old/A", 3),
            // An operator has added or removed a CA, or restored an old kubeconfig.
            ("old/AB", "old/A", "old/A", "old/A", "", "old/AB", "old/A", 0),
            ("old/AB", "", "old/A", "old/A", "", "old/AB", "old/A", 0),
            ("old/AB", "old/A", "new/A", "new/AB", "", "new/AB", "new/A", 1),
            ("old/A", "old/AB", "old/AB", "old/AB", "", "old/A", "old/AB", 0),
            ("old/B", "old/A", "old/A", "old/B old/AB", "", "old/B", "old/A", 1),
            ("old/A", "old/B", "old/B", "old/AB", "", "old/AB", "old/B", 2),
            // An operator has set the address.
            ("lb/A", "old/A", "new/A", "lb/A new/A", "", "lb/A", "new/A", 1),
            ("lb/A", "old/A", "old/A", "old/A", "", "old/A", "old/A", 2),
            ("localhost/A", "", "old/A", "old/A", "", "localhost/A", "old/A", 0),
            ("localhost/A", "old/A", "old/AB", "old/AB", "", "localhost/AB", "old/AB", 2),
            ("localhost/B", "old/B", "old/B", "old/B", "", "localhost/B", "old/B", 2),
            ("localhost/A", "localhost/A", "new/A", "new/A", "", "new/A", "new/A", 1),
        ] {
            let known = world.known(own, before);
            let mut api_servers = ApiServers { world: &world, accepting, rejecting, calls: 0 };
            let following = Following::new(&known, world.answer(told, "AB"), None);
            let outcome = following.for_a_certificate(known.own.as_ref().unwrap(), &mut api_servers);
            let expected = match expected.strip_prefix('!') {
                Some(rejecting) => Err(Rejected(world.cluster(rejecting).unwrap())),
                None => Ok((world.cluster(expected).unwrap(), world.cluster(noted))),
            };
            assert!(
                (outcome.map(|it| (it.record.own, it.record.published)), api_servers.calls) == (expected, calls),
                "{case:?}"
            );
        }
    }

    #[test]
    fn a_token_goes_with_an_address_that_works_and_with_cas_that_are_vouched_for() {
        let world = World::new();
        // The node's cluster, what the server publishes and its certificate names, what answers, and the choice.
        for case @ (own, told, named, working, expected) in [
            ("", "new/B", "B", "new/B", "new/B"),
            ("", "new/B", "B", "", ""),
            ("", "new/B", "", "new/B", "new/B"),
            ("", "new/B", "A", "new/B", ""),
            ("", "new/AB", "A", "new/A new/AB", "new/A"),
            ("old/A", "new/B", "B", "new/B old/B", "new/B"),
            ("old/A", "new/B", "B", "old/B", "old/B"),
            ("old/A", "new/B", "B", "old/A", ""),
            ("old/A", "new/B", "", "new/B old/A", ""),
            ("old/A", "new/AB", "", "new/A new/AB", "new/A"),
            ("old/A", "", "", "old/A", "old/A"),
        ] {
            let known = world.known(own, own);
            let chosen = Following::new(&known, world.answer(told, named), None).for_a_token(&|cluster, _| {
                ensure!(world.is_among(cluster, working), "down");
                Ok(())
            });
            assert!(chosen.ok().map(|(it, ())| it.record.own) == world.cluster(expected), "{case:?}");
        }
    }
}
