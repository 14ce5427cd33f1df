//! The client: leaves kubelet what it needs to run as this machine, and exits.
//!
//! `plan` reads kubelet's files (`kubelet/`) and the `record` of the last join, and has `verdict` and `course`
//! decide. Then [`run`] moves aside what blocks kubelet, and either skips or joins.
//!
//! In a join, `discovery` finds the cluster's address and CA, `servers` trades this machine's proof for a token, and
//! [`join`] writes the bootstrap kubeconfig. Kubelet then asks for its certificate by itself.
//!
//! A node without `--kubeapi-url` "follows the server": on every run it asks the server where the cluster is.

mod assignment;
mod cluster;
mod config;
mod course;
mod discovery;
pub mod dry_run;
pub mod kubeadm;
mod kubelet;
mod plan;
mod record;
mod retry;
mod servers;
mod tls_files;
mod verdict;

use std::path::Path;

use anyhow::{Context, Result};
use log::{debug, info, warn};

use crate::base::failure::{Failure, OrFail};
use crate::base::files;
use crate::base::time::Deadline;
use crate::identity::Prover;
use crate::kube::Api;
use crate::kube::kubeconfig::Access;
pub use assignment::check_fits_environment_file;
use cluster::Cluster;
pub use config::Config;
pub use kubelet::USUAL_KUBECONFIGS;
use kubelet::{Disk, Move};
use plan::{Joined, Need, Next, Plan};
use record::Record;
use servers::{Granted, Round};

pub fn run(config: &Config) -> Result<(), Failure> {
    let deadline = Deadline::after(config.timeout);
    let mut prover = (config.source.prover)(&config.identity).or_misconfigured()?;
    let plan = plan::make(config, &mut *prover, deadline)?;
    clear_the_way(config, &plan).or_give_up()?;
    match &plan.next {
        Next::Skip(joined) => skip(config, &plan.disk, joined, deadline),
        Next::Join(need) => join(config, &plan.disk, need, &mut *prover, deadline),
    }
}

/// Does what needs no server.
fn clear_the_way(config: &Config, plan: &Plan) -> Result<()> {
    plan.move_at_once.iter().try_for_each(Move::carry_out)?;
    if plan.is_clone {
        // The machine that this disk was cloned from may have left an unused token here.
        files::remove(&config.bootstrap_kubeconfig)?;
        config.kubelet_env.as_deref().map(files::remove).transpose()?;
        // The record goes last, because it is what tells the next run to finish after a power cut.
        return Record::forget(&config.state_dir);
    }
    for path in &plan.disk.cert_dir.unlinked {
        if let Err(error) = kubelet::relink(path) {
            warn!("kubelet will not be able to renew its certificate, which is a plain file: {error:#}");
        }
    }
    Ok(())
}

fn skip(config: &Config, disk: &Disk, joined: &Joined, deadline: Deadline) -> Result<(), Failure> {
    hand_over(config, &joined.record).or_give_up()?;
    follow(config, disk, joined).or_give_up()?;
    if let Some(settings) = &config.kubeadm {
        let api = joined.cluster.api(disk.access().or_give_up()?).or_misconfigured()?;
        retry::until_done(config, deadline, |_| Ok(kubeadm::repair(settings, &joined.for_kubeadm(&api, deadline))?))?;
    }
    info!("skipped: {joined}");
    Ok(())
}

/// The kubeconfig is written last, so that after a power cut the next run still finds it out of date.
fn follow(config: &Config, disk: &Disk, joined: &Joined) -> Result<()> {
    let Some(kubeconfig) = disk.kubeconfig.as_ref().filter(|_| joined.cluster_is_new) else { return Ok(()) };
    let cluster = &joined.cluster;
    joined.outdated_serving_pair(disk).iter().try_for_each(Move::carry_out)?;
    if config.kubeadm.is_some() {
        kubeadm::update_ca(&cluster.roots)?;
    }
    kubeconfig.update(cluster, &own_ca_files(config))?;
    info!("updated {} to {cluster}", kubeconfig.path.display());
    Ok(())
}

fn join(config: &Config, disk: &Disk, need: &Need, prover: &mut dyn Prover, deadline: Deadline) -> Result<(), Failure> {
    if need.replaces_credential {
        info!("joining afresh, because {}", need.why);
    } else {
        debug!("kubelet needs a token: {}", need.why);
    }
    let (cluster, Granted { assignment, token, request_id }) = get_token(config, disk.cluster(), prover, deadline)?;
    let token = token.context("the server gave no token").or_give_up()?;
    let (path, bootstrap) = (&config.bootstrap_kubeconfig, cluster.bootstrap_kubeconfig(&token).or_give_up()?);
    let name = assignment.name.clone();

    // The files are read again, because some have been moved and the wait may have been long.
    let disk = Disk::read(config);
    let in_the_way = need.in_the_way(&disk, Some(&name), Some(&cluster));
    in_the_way.iter().try_for_each(|it| disk.check_may_move(&it.why)).or_misconfigured()?;

    // All that kubelet needs goes before the token, so that it never finds a token without the rest.
    if let Some(settings) = &config.kubeadm {
        let api = Access::parse(bootstrap.expose(), path).and_then(Api::new).or_give_up()?;
        let node = kubeadm::Node { name: &name, api: &api, roots: &cluster.roots, deadline };
        retry::until_done(config, deadline, |_| Ok(kubeadm::join(settings, &node)?))?;
    }
    if let Some(kubeconfig) = disk.kubeconfig.as_ref().filter(|_| config.follows() && !disk.is_on_a_master()) {
        kubeconfig.update_ca_files(&cluster, &own_ca_files(config)).or_give_up()?;
    }
    if config.kubelet_env.is_none() && !assignment.registration_flags().is_empty() {
        warn!("there is no --kubelet-env, so give kubelet these flags yourself:{}", assignment.registration_flags());
    }
    let machine = plan::identify(config, prover, deadline).map(|(machine, _)| machine);
    hand_over(config, &Record { machine, assignment }).or_give_up()?;
    files::replace(path, bootstrap.expose().as_bytes()).or_give_up()?;
    // The old credentials might still work, so they are moved only once the token is safely written.
    in_the_way.iter().try_for_each(Move::carry_out).or_give_up()?;

    let (id, path) = (token.id, path.display());
    info!("authorized as {name} (request {request_id}): wrote the token {id} to {path}; start kubelet under that name");
    Ok(())
}

/// The cluster is settled first, so that no token is minted that kubelet could not use.
fn get_token(
    config: &Config,
    own: Option<Cluster>,
    prover: &mut dyn Prover,
    deadline: Deadline,
) -> Result<(Cluster, Granted), Failure> {
    let mut reader = tls_files::Reader::default();
    retry::until_done(config, deadline, |pace| {
        let files = reader.read(config)?;
        files.check_clock(config).or_give_up()?;
        let cluster = discovery::cluster_to_join(config, &files, own.as_ref(), deadline)?;
        let granted = Round { servers: &config.servers, deadline }.until_answered(pace, &mut |target| {
            servers::ask_for_token(target, config, files.for_server(), prover, false)
        })?;
        Ok((cluster, granted))
    })
}

/// Remembers the join, and tells kubelet its name and how to register.
fn hand_over(config: &Config, record: &Record) -> Result<()> {
    record.save(&config.state_dir);
    let Some(path) = &config.kubelet_env else { return Ok(()) };
    let content = record.assignment.environment_file(&config.bootstrap_kubeconfig);
    files::update(path, content.as_bytes(), files::PRIVATE).map(drop)
}

/// What the node trusts is the operator's choice, so following never rewrites these.
fn own_ca_files(config: &Config) -> Vec<&Path> {
    config.api_ca.iter().chain([&config.server_ca]).map(|path| path.as_path()).collect()
}
