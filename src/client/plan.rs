//! Works out what a run has to do, and changes nothing. A real run carries the plan out, and a dry run prints it.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use log::warn;

use super::assignment::Assignment;
use super::change::Change;
use super::cluster::{ApiAnswer, Cluster};
use super::config::Config;
use super::discovery;
use super::following::{self, Destination, Known, Rejected};
use super::kubeadm;
use super::kubelet::{self, Disk, NOT_FROM_THE_CA};
use super::record::{self, Record};
use super::tls_files;
use super::verdict::{self, Facts, Verdict};
use crate::base::failure::{Failure, OrFail};
use crate::base::time::{Deadline, rfc3339};
use crate::identity::{Naming, Prover};
use crate::protocol::{DEFAULT_CLIENT_COMMON_NAME, Identity, NodeName};

/// A silent TPM, metadata service or server may each hold up a joined node for two seconds at most.
/// This is a little less, because timers fire late.
const BRIEFLY: Duration = Duration::from_millis(1850);

pub struct Plan {
    pub disk: Disk,
    pub known: Known,
    /// What needs no server, and so is done before anything else.
    pub at_once: Vec<Change>,
    /// Why kubelet needs a token, or needs none.
    pub why: String,
    /// `Some` if kubelet will use its certificate.
    pub joined: Option<(Record, Destination)>,
    /// Whether kubelet's credential loads, and has to make way once a token is in hand.
    pub replaces_credential: bool,
}

pub fn make(config: &Config, prover: &mut dyn Prover, deadline: Deadline) -> Result<Plan, Failure> {
    let (mut disk, record) = (Disk::read(config), Record::read(&config.state_dir));
    let user = disk.pair().map(|pair| pair.user().unwrap_or_default());
    let has_a_past = user.is_some() || record.is_some();
    let known = known_cluster(config, &disk, has_a_past);
    let (machine, own_name) = has_a_past.then(|| identify(config, prover, deadline)).flatten().unzip();
    let facts = Facts {
        user: user.as_deref(),
        kubeconfig: disk.configured.as_ref().map(|pair| pair.expires()).map_err(String::as_str),
        record: record.as_ref(),
        machine: machine.as_ref(),
        own_name: own_name.as_ref().and_then(Option::as_ref),
    };
    let verdict = verdict::decide(&facts, SystemTime::now());

    let is_clone = matches!(verdict, Verdict::Cloned(_));
    let mut moves = std::mem::take(&mut disk.damaged);
    let mut others: Vec<_> = disk.cert_dir.unlinked.iter().cloned().map(Change::Relink).collect();
    let (why, joined, replaces_credential) = match verdict {
        Verdict::NotANode(why) => return Err(anyhow!("{why}; remove that kubeconfig")).or_misconfigured(),
        Verdict::NeedsToken(why) => (why, None, false),
        Verdict::Misnamed(why) => (why, None, true),
        Verdict::Cloned(why) => {
            if let Some(everything) = disk.all_credentials(why.clone()) {
                moves.retain(|damaged| !damaged.files.iter().any(|file| everything.files.contains(file)));
                moves.push(everything);
            }
            // The record goes last, because it is what tells the next run to finish after a power cut.
            let record = config.state_dir.join(record::JOINED);
            let left = [&config.bootstrap_kubeconfig].into_iter().chain(&config.kubelet_env).chain([&record]);
            others = left.filter(|path| path.exists()).cloned().map(Change::Remove).collect();
            (why, None, false)
        }
        Verdict::Usable(name) => {
            let earlier = record.as_ref().filter(|record| record.assignment.name == name);
            let machine = machine.or_else(|| earlier?.machine.clone());
            let assignment = earlier.map_or(Assignment::only(name), |earlier| earlier.assignment.clone());
            let loaded = || Some((disk.kubeconfig.as_ref()?.path.display(), disk.cluster()?, disk.pair()?));
            let (path, own, pair) = loaded().context("kubelet's kubeconfig has just changed").or_give_up()?;
            let held =
                format!("a certificate for {} in {path}, valid until {}", assignment.name, rfc3339(pair.expires()));
            let record = Record { machine, assignment };
            match destination(config, &disk, &known, own, pair, deadline) {
                Ok(to) => (format!("kubelet has {held}, and needs no token"), Some((record, to)), false),
                Err(Rejected(it)) => {
                    (format!("the API server at {} rejects kubelet's certificate", it.url), None, true)
                }
            }
        }
    };
    if let Some(why) = moves.first().map(|first| &first.why).or(replaces_credential.then_some(&why)) {
        disk.check_may_move(why).or_misconfigured()?;
    }
    if joined.is_none() && record.is_some() && kubelet::left_its_token_unused(config, &disk) {
        warn!(
            "kubelet did not use its last token, unless its files were removed since; `journalctl -u kubelet` says why"
        );
    }
    if is_clone {
        disk.forget_credentials();
    }
    let at_once = moves.into_iter().map(Change::MoveAside).chain(others).collect();
    Ok(Plan { disk, known, at_once, why, joined, replaces_credential })
}

fn known_cluster(config: &Config, disk: &Disk, has_a_past: bool) -> Known {
    let (remembered, published) = record::recall_cluster(&config.state_dir).unzip();
    let own = disk.cluster().or(remembered);
    // A node that something else has joined may lose its kubeconfig before we have seen it.
    let authorities = own.as_ref().map(Cluster::pins).or_else(|| kubelet::pins_on_disk(config).filter(|_| has_a_past));
    Known { own, published: published.flatten(), authorities }
}

/// Which machine this is, and its node name if that can be known without the server.
pub fn identify(config: &Config, prover: &mut dyn Prover, deadline: Deadline) -> Option<(Identity, Option<NodeName>)> {
    // With alwaysallow, the identity here is only the hostname. `--kubelet-env` gives kubelet the name in its
    // certificate, so a new hostname does no harm and must not look like a clone.
    if config.source.naming == Naming::Asked && !config.name_is_explicit && config.kubelet_env.is_some() {
        return None;
    }
    let described = prover.describe(deadline.within(BRIEFLY));
    let own = described.inspect_err(|error| warn!("cannot tell which machine this is: {:#}", error.error())).ok()?;
    match config.source.naming {
        Naming::Server => Some((own.identity, None)),
        // The shared certificate is a mistake in the settings, and not another machine.
        Naming::ClientCertificate if own.name.as_str() == DEFAULT_CLIENT_COMMON_NAME => None,
        Naming::Asked | Naming::ClientCertificate => Some((own.identity, Some(own.name))),
    }
}

/// Where a kubelet whose certificate has not expired is to use it.
fn destination(
    config: &Config,
    disk: &Disk,
    known: &Known,
    own: Cluster,
    pair: &kubelet::Pair,
    deadline: Deadline,
) -> Result<Destination, Rejected> {
    let mut ask = |cluster: &Cluster| {
        let answer = disk.try_certificate(cluster, deadline);
        if let ApiAnswer::Missing(error) = &answer {
            let doubt = if config.follows() { "the cluster may have changed" } else { NOT_FROM_THE_CA };
            warn!("{doubt}, and there is no answer from {error:#}");
        }
        answer
    };
    match (&config.api_url, tls_files::api_roots(config)) {
        (None, Ok(pinned)) => discovery::for_a_joined_node(config, known, pinned, deadline.within(BRIEFLY))
            .for_a_certificate(&own, pair, &mut ask),
        (Some(url), Ok(Some(roots))) => {
            let given = Cluster { url: url.clone(), roots };
            following::check_certificate(&given, &given.roots, pair, &mut ask).map(|()| Destination::fixed(own))
        }
        // Kubelet does not read --kubeapi-ca, so a mistake there must not stop a node that works.
        _ => Ok(Destination { published: known.published.clone(), ..Destination::fixed(own) }),
    }
}

impl Plan {
    /// Points kubelet's files at the cluster, and adds those of `--kubeadm`. In a join, a kubeconfig that stays is
    /// brought up to date too, because the next run would take an old address or CA in it for the operator's.
    pub fn changes(&self, config: &Config, to: &Cluster, files: kubeadm::Files) -> Result<Vec<Change>, Failure> {
        let (old, kubeconfig_stays) = (self.known.own.as_ref(), !self.replaces_credential);
        let pointing = kubelet::point_at(config, &self.disk, old, to, &files.ca_files, kubeconfig_stays);
        Ok(pointing.or_give_up()?.into_iter().chain(files.changes).collect())
    }

    /// All that is changed on a joined node. It makes no call while kubelet's files are whole.
    pub fn upkeep(
        &self,
        config: &Config,
        name: &NodeName,
        to: &Destination,
        deadline: Deadline,
    ) -> Result<Vec<Change>, Failure> {
        let mut files = kubeadm::Files::default();
        if let Some(settings) = &config.kubeadm {
            let (socket, api) = (&settings.runtime(true)?, &|| to.reached.api(self.disk.access()?));
            files = kubeadm::files_to_repair(&kubeadm::Node { name, socket, api, deadline })?;
        }
        let outdated = self.disk.outdated_serving_pair(name, &to.cluster).map(Change::MoveAside);
        Ok(outdated.into_iter().chain(self.changes(config, &to.cluster, files)?).collect())
    }

    /// What is moved once a token for this name and cluster is written. A dry run may not have learnt them.
    pub fn in_the_way(&self, granted: Option<(&NodeName, &Cluster)>) -> Result<Option<Change>, Failure> {
        let in_the_way = match self.replaces_credential {
            true => self.disk.all_credentials(self.why.clone()),
            false => granted.and_then(|(name, cluster)| self.disk.in_the_way_of(name, cluster)),
        };
        in_the_way.iter().try_for_each(|it| self.disk.check_may_move(&it.why)).or_misconfigured()?;
        Ok(in_the_way.map(Change::MoveAside))
    }
}
