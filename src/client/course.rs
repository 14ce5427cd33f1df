//! Decides which cluster kubelet is to use, and whether its certificate is still good there.
//! The callers supply the questions to the API server.

use anyhow::Result;

use super::cluster::{Cluster, Reception};
use crate::pki::Credential;

/// What to do about a kubelet whose certificate has not expired.
#[derive(Debug, PartialEq)]
pub enum Course {
    Keep,
    /// Write this address and CA into kubelet's kubeconfig.
    Update(Cluster),
    /// This cluster's API server rejects the certificate.
    Rejoin(Cluster),
}

type Ask<'a> = &'a mut dyn FnMut(&Cluster) -> Reception;

/// For a node that keeps its address and CA. A certificate that this CA signed is good without a call. Otherwise we
/// ask the API server, because some clusters sign clients with another CA.
pub fn staying(cluster: &Cluster, credential: &Credential, ask: Ask) -> Course {
    if !credential.is_from(&cluster.roots) && matches!(ask(cluster), Reception::Rejected) {
        return Course::Rejoin(cluster.clone());
    }
    Course::Keep
}

/// For a node that follows the server. It leaves its `own` address and CA only if an API server answers under the
/// new ones.
pub fn following(own: &Cluster, wanted: &Cluster, credential: &Credential, ask: Ask) -> Course {
    for candidate in candidates(Some(own), wanted).into_iter().filter(|candidate| candidate != own) {
        match ask(&candidate) {
            Reception::Accepted => return Course::Update(candidate),
            Reception::Rejected => return Course::Rejoin(candidate),
            Reception::NoAnswer(_) => {}
        }
    }
    staying(own, credential, ask)
}

/// For a node that follows the server and needs a token. The error is that of the wanted address.
pub fn joining(own: Option<&Cluster>, wanted: &Cluster, check: &dyn Fn(&Cluster) -> Result<()>) -> Result<Cluster> {
    let Err(error) = check(wanted) else { return Ok(wanted.clone()) };
    candidates(own, wanted).into_iter().skip(1).find(|candidate| check(candidate).is_ok()).ok_or(error)
}

/// The wanted address and then the node's old one, both with the wanted CA. A node that cannot reach the new address
/// must still learn of a new CA.
fn candidates(own: Option<&Cluster>, wanted: &Cluster) -> Vec<Cluster> {
    let old_address = own.map(|own| own.url.clone()).filter(|url| *url != wanted.url);
    [wanted.url.clone()]
        .into_iter()
        .chain(old_address)
        .map(|url| Cluster { url, roots: wanted.roots.clone() })
        .collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use anyhow::{anyhow, ensure};

    use super::*;
    use crate::pki::{Authority, PrivateKey, Purpose};

    const DAY: Duration = Duration::from_secs(86400);

    /// Two CAs with one name, `A` and `B`, and a certificate from `A`.
    struct World {
        authorities: [Authority; 2],
        credential: Credential,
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
            Self { authorities, credential: Credential::new(vec![leaf], key).unwrap() }
        }

        /// From a host and a bundle, such as `old/AB`.
        fn cluster(&self, text: &str) -> Cluster {
            let (host, bundle) = text.split_once('/').unwrap();
            let root = |letter| self.authorities[usize::from(letter == 'B')].credential().leaf.clone();
            Cluster { url: format!("https://{host}").parse().unwrap(), roots: bundle.chars().map(root).collect() }
        }

        fn is_among(&self, cluster: &Cluster, list: &str) -> bool {
            list.split_whitespace().any(|text| self.cluster(text) == *cluster)
        }
    }

    #[test]
    fn a_joined_node_changes_only_on_an_answer() {
        let world = World::new();
        let update = |text| Course::Update(world.cluster(text));
        let rejoin = |text| Course::Rejoin(world.cluster(text));
        // The own and the wanted cluster, those that accept and that reject, the course, and the calls made.
        for (own, wanted, accepting, rejecting, expected, calls) in [
            ("old/A", "old/A", "", "old/A", Course::Keep, 0),
            ("old/AB", "old/BA", "old/AB", "", Course::Keep, 0),
            ("old/B", "old/B", "old/B", "", Course::Keep, 1),
            ("old/B", "old/B", "", "", Course::Keep, 1),
            ("old/B", "old/B", "", "old/B", rejoin("old/B"), 1),
            ("old/A", "old/AB", "old/AB", "", update("old/AB"), 1),
            ("old/A", "old/AB", "", "", Course::Keep, 1),
            ("old/A", "old/B", "old/B", "", update("old/B"), 1),
            ("old/A", "old/B", "", "old/B", rejoin("old/B"), 1),
            ("old/A", "new/A", "new/A old/A", "", update("new/A"), 1),
            ("old/A", "new/A", "old/A", "", Course::Keep, 1),
            ("old/A", "new/B", "old/A", "new/B", rejoin("new/B"), 1),
            ("old/A", "new/AB", "old/AB", "", update("old/AB"), 2),
            ("old/A", "new/B", "", "old/B", rejoin("old/B"), 2),
            ("old/A", "new/B", "old/A", "", Course::Keep, 2),
        ] {
            let mut asked = 0;
            let course = following(&world.cluster(own), &world.cluster(wanted), &world.credential, &mut |cluster| {
                asked += 1;
                match (world.is_among(cluster, accepting), world.is_among(cluster, rejecting)) {
                    (true, _) => Reception::Accepted,
                    (_, true) => Reception::Rejected,
                    _ => Reception::NoAnswer(anyhow!("down")),
                }
            });
            assert!((course, asked) == (expected, calls), "{own} to {wanted}, with {accepting:?} and {rejecting:?}");
        }
    }

    #[test]
    fn a_token_goes_with_an_address_that_works_and_never_with_the_old_ca() {
        let world = World::new();
        for (own, working, expected) in [
            (None, "new/B", Some("new/B")),
            (None, "", None),
            (Some("old/A"), "new/B old/B", Some("new/B")),
            (Some("old/A"), "old/B", Some("old/B")),
            (Some("old/A"), "old/A", None),
        ] {
            let chosen = joining(own.map(|own| world.cluster(own)).as_ref(), &world.cluster("new/B"), &|cluster| {
                ensure!(world.is_among(cluster, working), "down");
                Ok(())
            });
            assert!(chosen.ok() == expected.map(|text| world.cluster(text)), "{own:?} with {working:?}");
        }
    }
}
