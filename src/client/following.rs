//! Decides which address and CAs kubelet is to use, and whether its certificate is still good there.
//! The callers supply the questions to the API server.
//!
//! A node applies what has changed since the server last spoke, so that what an operator set on it stays.

use anyhow::{Result, anyhow};

use super::cluster::{ApiAnswer, Cluster, apply_changes, have_one_in_common};
use super::kubelet::Pair;
use crate::pki::{CaPin, Certificate};

/// What a node knows of its cluster before it asks.
#[derive(Default)]
pub struct Known {
    /// From kubelet's kubeconfig, or else from the last run.
    pub own: Option<Cluster>,
    /// What the server has published, as far as the node has applied it.
    pub published: Option<Cluster>,
    /// The CAs that the node has, or `None` if it has never joined.
    pub authorities: Option<Vec<CaPin>>,
}

pub struct Following<'a> {
    known: &'a Known,
    /// What the server publishes now, less the CAs that it may not introduce. `None` if that leaves nothing.
    told: Option<Cluster>,
    /// The node's own `--kubeapi-ca`, which wins over everything.
    pinned: Option<Vec<Certificate>>,
    pub refusal: Option<String>,
}

pub struct Destination {
    /// What goes into kubelet's files.
    pub cluster: Cluster,
    /// The same, at the address that answered. Kubelet's own may be a load balancer that has yet to start.
    pub reached: Cluster,
    /// The next run's [`Known::published`].
    pub published: Option<Cluster>,
    pub refusal: Option<String>,
}

/// The API server of this cluster rejects kubelet's certificate.
#[derive(Debug, PartialEq)]
pub struct Rejected(pub Cluster);

type Ask<'a> = &'a mut dyn FnMut(&Cluster) -> ApiAnswer;

/// A certificate from one of the `issuers` is good without a call. Otherwise we ask the API server, because some
/// clusters sign clients with another CA.
pub fn check_certificate(cluster: &Cluster, issuers: &[Certificate], pair: &Pair, ask: Ask) -> Result<(), Rejected> {
    let is_rejected = !pair.is_from(issuers) && matches!(ask(cluster), ApiAnswer::Rejected);
    if is_rejected { Err(Rejected(cluster.clone())) } else { Ok(()) }
}

impl Destination {
    pub fn fixed(cluster: Cluster) -> Self {
        Self { reached: cluster.clone(), cluster, published: None, refusal: None }
    }
}

impl<'a> Following<'a> {
    /// The `answer` is what the server publishes, and the CAs that its certificate names.
    pub fn new(known: &'a Known, answer: Option<(Cluster, Vec<CaPin>)>, pinned: Option<Vec<Certificate>>) -> Self {
        let Some((Cluster { url, roots }, named)) = answer else {
            return Self { known, told: None, pinned, refusal: None };
        };
        let may_take = |root: &Certificate| match &known.authorities {
            Some(held) => held.contains(&root.pin()) || named.contains(&root.pin()),
            None => named.is_empty() || named.contains(&root.pin()),
        };
        let (roots, refused) = match pinned.clone() {
            Some(pinned) => (pinned, Vec::new()),
            None => roots.into_iter().partition(may_take),
        };
        let refusal = refused.iter().map(|root| root.pin().to_string()).reduce(|all, next| format!("{all} and {next}"));
        let refusal = refusal.map(|pins| {
            format!(
                "refusing the cluster CA {pins}, because the server's certificate does not name it; if it is yours, \
                 run `node-authorizer install`, or `node-authorizer certs --cluster-ca` for a server that you set up"
            )
        });
        Self { known, told: (!roots.is_empty()).then_some(Cluster { url, roots }), pinned, refusal }
    }

    /// A joined node leaves its `own` address and CAs only if an API server answers under the new ones.
    pub fn for_a_certificate(&self, own: &Cluster, pair: &Pair, ask: Ask) -> Result<Destination, Rejected> {
        let candidates = self.candidates();
        let last_change = candidates.iter().rposition(|candidate| self.for_kubelet(candidate) != *own);
        for candidate in last_change.map_or(&[][..], |last| &candidates[..=last]) {
            match ask(candidate) {
                ApiAnswer::Accepted => return Ok(self.settle_on(candidate)),
                ApiAnswer::Rejected => return Err(Rejected(candidate.clone())),
                ApiAnswer::Missing(_) => {}
            }
        }
        check_certificate(own, &self.told.as_ref().unwrap_or(own).roots, pair, ask).map(|()| self.settle_on(own))
    }

    /// The error is that of the first choice. A server of another cluster is not asked for a token at all.
    pub fn for_a_token(&self, check: &dyn Fn(&Cluster) -> Result<()>) -> Result<Destination> {
        let mut error = self.refusal.clone().map(anyhow::Error::msg);
        if self.told.is_some() || error.is_none() {
            for candidate in self.candidates() {
                match check(&candidate) {
                    Ok(()) => return Ok(self.settle_on(&candidate)),
                    Err(silence) => error = error.or(Some(silence.context("the API server does not answer"))),
                }
            }
        }
        Err(error.unwrap_or_else(|| anyhow!("this node knows of no cluster")))
    }

    /// What to try, best first. Both addresses get the new CAs, so that a node which can reach only one learns them.
    fn candidates(&self) -> Vec<Cluster> {
        let Some(own) = &self.known.own else { return self.told.iter().cloned().collect() };
        let Some(told) = &self.told else {
            return vec![Cluster { url: own.url.clone(), roots: self.pinned.as_ref().unwrap_or(&own.roots).clone() }];
        };
        let before = self.known.published.as_ref().map_or(&[][..], |published| &published.roots);
        let changed = self.pinned.clone().unwrap_or_else(|| apply_changes(&own.roots, before, &told.roots));
        // A kubeconfig from an old backup may have none of the server's CAs. Adding them is the last resort.
        let with_all = (!have_one_in_common(&changed, &told.roots)).then(|| apply_changes(&changed, &[], &told.roots));
        let mut urls = if self.is_the_operators(own) { vec![&own.url, &told.url] } else { vec![&told.url, &own.url] };
        urls.dedup();
        let bundles = [changed].into_iter().chain(with_all).filter(|roots| !roots.is_empty());
        bundles
            .flat_map(|roots| urls.iter().map(move |&url| Cluster { url: url.clone(), roots: roots.clone() }))
            .collect()
    }

    /// Whether the address came from elsewhere than the server.
    fn is_the_operators(&self, own: &Cluster) -> bool {
        self.known.published.as_ref().is_none_or(|published| published.url != own.url)
    }

    /// An operator's loopback address always stays, because its load balancer may be a pod that kubelet starts.
    fn for_kubelet(&self, reached: &Cluster) -> Cluster {
        let stays = self.known.own.as_ref().filter(|own| own.url.is_loopback() && self.is_the_operators(own));
        Cluster { url: stays.unwrap_or(reached).url.clone(), roots: reached.roots.clone() }
    }

    /// A change that the node could not apply is not noted as published, so that the next run tries it again.
    fn settle_on(&self, reached: &Cluster) -> Destination {
        let (cluster, before) = (self.for_kubelet(reached), self.known.published.as_ref());
        let has_the_cas = self.candidates().iter().any(|candidate| candidate.has_exactly(&cluster.roots));
        let published = self.told.as_ref().filter(|_| has_the_cas).map(|told| {
            let still_in_use = before.filter(|before| before.url == cluster.url);
            Cluster { url: still_in_use.unwrap_or(told).url.clone(), roots: told.roots.clone() }
        });
        let (published, refusal) = (published.or(before.cloned()), self.refusal.clone());
        Destination { cluster, reached: reached.clone(), published, refusal }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use anyhow::ensure;

    use super::*;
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
            Known { authorities: own.as_ref().map(Cluster::pins), own, published: self.cluster(published) }
        }

        fn answer(&self, told: &str, named: &str) -> Option<(Cluster, Vec<CaPin>)> {
            self.cluster(told).zip(self.cluster(&format!("any/{named}")).map(|named| named.pins()))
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
            ("localhost/A", "localhost/A", "new/A", "new/A", "", "new/A", "new/A", 1),
        ] {
            let (known, mut asked) = (world.known(own, before), 0);
            let following = Following::new(&known, world.answer(told, "AB"), None);
            let outcome = following.for_a_certificate(known.own.as_ref().unwrap(), &world.pair, &mut |cluster| {
                asked += 1;
                match (world.is_among(cluster, accepting), world.is_among(cluster, rejecting)) {
                    (true, _) => ApiAnswer::Accepted,
                    (_, true) => ApiAnswer::Rejected,
                    _ => ApiAnswer::Missing(anyhow!("down")),
                }
            });
            let expected = match expected.strip_prefix('!') {
                Some(rejecting) => Err(Rejected(world.cluster(rejecting).unwrap())),
                None => Ok((world.cluster(expected).unwrap(), world.cluster(noted))),
            };
            assert!((outcome.map(|it| (it.cluster, it.published)), asked) == (expected, calls), "{case:?}");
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
            let chosen = Following::new(&known, world.answer(told, named), None).for_a_token(&|cluster| {
                ensure!(world.is_among(cluster, working), "down");
                Ok(())
            });
            assert!(chosen.ok().map(|it| it.cluster) == world.cluster(expected), "{case:?}");
        }
    }
}
