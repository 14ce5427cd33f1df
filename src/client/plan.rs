//! Works out what a run has to do, and changes nothing. A real run carries the plan out, and a dry run prints it.

use std::fmt;
use std::path::PathBuf;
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
}

pub enum Next {
    Skip(Box<Joined>),
    Join(TokenNeeded),
}

/// Kubelet will use its certificate.
pub struct Joined {
    pub record: Record,
    pub kubeconfig: PathBuf,
    expires: SystemTime,
    pub destination: Destination,
}

pub struct TokenNeeded {
    pub why: String,
    /// Whether kubelet's credential loads, and has to make way once the token is in hand.
    pub replaces_credential: bool,
    /// A warning, if kubelet has nothing to show for its last token.
    pub unused_token: Option<&'static str>,
}

pub fn make(config: &Config, prover: &mut dyn Prover, deadline: Deadline) -> Result<(Plan, Next), Failure> {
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
    let join = |why, replaces_credential| {
        let unused_token = kubelet::unused_token(config, &disk).filter(|_| record.is_some());
        Next::Join(TokenNeeded { why, replaces_credential, unused_token })
    };
    let next = match verdict {
        Verdict::NotANode(why) => return Err(anyhow!("{why}; remove that kubeconfig")).or_misconfigured(),
        Verdict::NeedsToken(why) => join(why, false),
        Verdict::Misnamed(why) => join(why, true),
        Verdict::Cloned(why) => {
            if let Some(everything) = disk.all_credentials(why.clone()) {
                moves.retain(|damaged| !damaged.files.iter().any(|file| everything.files.contains(file)));
                moves.push(everything);
            }
            // The record goes last, because it is what tells the next run to finish after a power cut.
            let record = config.state_dir.join(record::JOINED);
            let left = [&config.bootstrap_kubeconfig].into_iter().chain(&config.kubelet_env).chain([&record]);
            others = left.filter(|path| path.exists()).cloned().map(Change::Remove).collect();
            join(why, false)
        }
        Verdict::Usable(name) => {
            let earlier = record.as_ref().filter(|record| record.assignment.name == name);
            let machine = machine.or_else(|| earlier?.machine.clone());
            let assignment = earlier.map_or(Assignment::only(name), |earlier| earlier.assignment.clone());
            let loaded = || Some((disk.kubeconfig.as_ref()?.path.clone(), disk.cluster()?, disk.pair()?));
            let (kubeconfig, own, pair) = loaded().context("kubelet's kubeconfig has just changed").or_give_up()?;
            match destination(config, &disk, &known, own, pair, deadline) {
                Ok(destination) => {
                    let record = Record { machine, assignment };
                    Next::Skip(Joined { record, kubeconfig, expires: pair.expires(), destination }.into())
                }
                Err(Rejected(it)) => join(format!("the API server at {} rejects kubelet's certificate", it.url), true),
            }
        }
    };
    let replacement = if let Next::Join(need) = &next { need.replaces_credential.then_some(&need.why) } else { None };
    if let Some(why) = moves.first().map(|first| &first.why).or(replacement) {
        disk.check_may_move(why).or_misconfigured()?;
    }
    if is_clone {
        disk.forget_credentials();
    }
    Ok((Plan { disk, known, at_once: moves.into_iter().map(Change::MoveAside).chain(others).collect() }, next))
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

impl TokenNeeded {
    /// What is done before the token is written. A kubeconfig that stays is brought up to date, because the next run
    /// would take an old address or CA in it for the operator's.
    pub fn changes(&self, config: &Config, plan: &Plan, to: &Cluster, files: kubeadm::Files) -> Result<Vec<Change>> {
        let stays = config.follows() && !self.replaces_credential;
        let mut changes = kubelet::point_at(config, &plan.disk, plan.known.own.as_ref(), to, &files.ca_files, stays)?;
        changes.extend(files.changes);
        Ok(changes)
    }

    /// What is moved once a token for this name and cluster is written. A dry run may not have learnt them.
    pub fn in_the_way(
        &self,
        disk: &Disk,
        name: Option<&NodeName>,
        cluster: Option<&Cluster>,
    ) -> Result<Option<Change>, Failure> {
        let in_the_way = match self.replaces_credential {
            true => disk.all_credentials(self.why.clone()),
            false => name.zip(cluster).and_then(|(name, cluster)| disk.in_the_way_of(name, cluster)),
        };
        in_the_way.iter().try_for_each(|it| disk.check_may_move(&it.why)).or_misconfigured()?;
        Ok(in_the_way.map(Change::MoveAside))
    }
}

impl Joined {
    /// What following the cluster and `--kubeadm` ask for. It makes no call while kubelet's files are whole.
    pub fn changes(&self, config: &Config, disk: &Disk, deadline: Deadline) -> Result<Vec<Change>, Failure> {
        let (name, Destination { cluster, reached, .. }) = (&self.record.assignment.name, &self.destination);
        let mut files = kubeadm::Files::default();
        if let Some(settings) = &config.kubeadm {
            let (socket, api) = (&settings.runtime(true)?, &|| reached.api(disk.access()?));
            files = kubeadm::files_to_repair(&kubeadm::Node { name, socket, api, deadline })?;
        }
        let outdated = disk.outdated_serving_pair(name, cluster).map(Change::MoveAside);
        let pointing =
            kubelet::point_at(config, disk, disk.cluster().as_ref(), cluster, &files.ca_files, true).or_give_up()?;
        Ok(outdated.into_iter().chain(pointing).chain(files.changes).collect())
    }
}

impl fmt::Display for Joined {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (name, path, expires) = (&self.record.assignment.name, self.kubeconfig.display(), rfc3339(self.expires));
        write!(formatter, "kubelet has a certificate for {name} in {path}, valid until {expires}, and needs no token")
    }
}
