//! Works out what a run has to do, and changes nothing. A real run carries the plan out, and a dry run prints it.

use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use log::warn;

use super::assignment::Assignment;
use super::cluster::{Cluster, Reception};
use super::config::Config;
use super::course::{self, Course};
use super::discovery;
use super::kubeadm;
use super::kubelet::{Disk, Move, NOT_FROM_THE_CA};
use super::record::Record;
use super::tls_files;
use super::verdict::{self, Facts, Verdict};
use crate::base::failure::{Failure, OrFail};
use crate::base::time::{Deadline, rfc3339};
use crate::identity::{Naming, Prover};
use crate::kube::Api;
use crate::protocol::{DEFAULT_CLIENT_COMMON_NAME, Identity, NodeName};

/// A silent TPM, metadata service or server may each hold up a joined node for two seconds at most.
/// This is a little less, because timers fire late.
const BRIEFLY: Duration = Duration::from_millis(1850);

pub struct Plan {
    pub disk: Disk,
    /// What can never work for this machine, and so is moved before anything else.
    pub move_at_once: Vec<Move>,
    /// Whether another machine joined with this disk.
    pub is_clone: bool,
    pub next: Next,
}

pub enum Next {
    Skip(Box<Joined>),
    Join(Need),
}

/// Kubelet will use its certificate.
pub struct Joined {
    pub record: Record,
    pub kubeconfig: PathBuf,
    expires: SystemTime,
    /// The address and CA that kubelet will use.
    pub cluster: Cluster,
    /// Whether the kubeconfig has to be updated to them.
    pub cluster_is_new: bool,
}

/// Kubelet needs a token.
pub struct Need {
    pub why: String,
    /// Whether kubelet's credential loads, and has to make way once the token is in hand.
    pub replaces_credential: bool,
}

pub fn make(config: &Config, prover: &mut dyn Prover, deadline: Deadline) -> Result<Plan, Failure> {
    let (mut disk, record) = (Disk::read(config), Record::read(&config.state_dir));
    let user = disk.credential().map(|credential| credential.leaf.common_name().unwrap_or_default());
    let has_a_past = user.is_some() || record.is_some();
    let (machine, own_name) = has_a_past.then(|| identify(config, prover, deadline)).flatten().unzip();
    let facts = Facts {
        user: user.as_deref(),
        kubeconfig: disk.configured.as_ref().map(|credential| credential.expires()).map_err(String::as_str),
        record: record.as_ref(),
        machine: machine.as_ref(),
        own_name: own_name.as_ref().and_then(Option::as_ref),
    };
    let verdict = verdict::decide(&facts, SystemTime::now());

    let is_clone = matches!(verdict, Verdict::Cloned(_));
    let mut move_at_once = std::mem::take(&mut disk.damaged);
    let join = |why, replaces_credential| Next::Join(Need { why, replaces_credential });
    let next = match verdict {
        Verdict::NotANode(why) => return Err(anyhow!("{why}; remove that kubeconfig")).or_misconfigured(),
        Verdict::NeedsToken(why) => join(why, false),
        Verdict::Misnamed(why) => join(why, true),
        Verdict::Cloned(why) => {
            if let Some(everything) = disk.all_credentials(why.clone()) {
                move_at_once.retain(|damaged| !damaged.files.iter().any(|file| everything.files.contains(file)));
                move_at_once.push(everything);
            }
            join(why, false)
        }
        Verdict::Usable(name) => {
            let (recorded, assignment) = match record.filter(|record| record.assignment.name == name) {
                Some(Record { machine, assignment }) => (machine, assignment),
                None => (None, Assignment::only(name)),
            };
            let record = Record { machine: machine.or(recorded), assignment };
            for_a_usable_certificate(config, &disk, record, deadline).or_give_up()?
        }
    };
    let replacement = if let Next::Join(Need { why, replaces_credential: true }) = &next { Some(why) } else { None };
    if let Some(why) = move_at_once.first().map(|first| &first.why).or(replacement) {
        disk.check_may_move(why).or_misconfigured()?;
    }
    Ok(Plan { disk, move_at_once, is_clone, next })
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

fn for_a_usable_certificate(config: &Config, disk: &Disk, record: Record, deadline: Deadline) -> Result<Next> {
    let loaded = || Some((disk.kubeconfig.as_ref()?, disk.cluster()?, disk.credential()?));
    let (kubeconfig, own, credential) = loaded().context("kubelet's kubeconfig changed while it was read")?;
    let mut ask = |cluster: &Cluster| {
        let reception = cluster.try_certificate(disk.access(), deadline);
        if let Reception::NoAnswer(error) = &reception {
            let at_stake =
                if *cluster == own || !config.follows() { NOT_FROM_THE_CA } else { "the cluster has changed" };
            warn!("{at_stake}, but kubelet keeps what it has, because there is no answer from {error:#}");
        }
        reception
    };
    let course = match (&config.api_url, tls_files::api_roots(config)) {
        (Some(url), Ok(Some(roots))) => course::staying(&Cluster { url: url.clone(), roots }, credential, &mut ask),
        // A master's kubelet often talks to the API server beside it, and must go on doing so.
        (None, Ok(pinned)) if !disk.is_on_a_master() => {
            let wanted = discovery::cluster_to_follow(config, &own, pinned, deadline.within(BRIEFLY));
            course::following(&own, &wanted, credential, &mut ask)
        }
        // Kubelet does not read --kubeapi-ca, so a mistake there must not stop a node that works.
        _ => Course::Keep,
    };
    let (cluster, cluster_is_new) = match course {
        Course::Keep => (own, false),
        Course::Update(cluster) => (cluster, true),
        Course::Rejoin(cluster) => {
            let why = format!("the API server at {} rejects kubelet's certificate", cluster.url);
            return Ok(Next::Join(Need { why, replaces_credential: true }));
        }
    };
    let (kubeconfig, expires) = (kubeconfig.path.clone(), credential.expires());
    Ok(Next::Skip(Joined { record, kubeconfig, expires, cluster, cluster_is_new }.into()))
}

impl Need {
    /// What is moved once a token for this name and cluster is in hand. A dry run may not have learnt them.
    pub fn in_the_way(&self, disk: &Disk, name: Option<&NodeName>, cluster: Option<&Cluster>) -> Option<Move> {
        if self.replaces_credential {
            disk.all_credentials(self.why.clone())
        } else {
            disk.in_the_way_of(name?, cluster?)
        }
    }
}

impl Joined {
    /// The serving certificate, if the update drops the CA that signed it.
    pub fn outdated_serving_pair(&self, disk: &Disk) -> Option<Move> {
        let old = disk.cluster().filter(|_| self.cluster_is_new)?;
        disk.cert_dir.serving.as_ref().filter(|serving| serving.is_from(&old.roots))?;
        disk.stale_serving_pair(&self.record.assignment.name, &self.cluster)
    }

    pub fn for_kubeadm<'a>(&'a self, api: &'a Api, deadline: Deadline) -> kubeadm::Node<'a> {
        kubeadm::Node { name: &self.record.assignment.name, api, roots: &self.cluster.roots, deadline }
    }
}

impl fmt::Display for Joined {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (name, path, expires) = (&self.record.assignment.name, self.kubeconfig.display(), rfc3339(self.expires));
        write!(formatter, "kubelet has a certificate for {name} in {path}, valid until {expires}, and needs no token")
    }
}
