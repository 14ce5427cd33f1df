//! The client: leaves kubelet what it needs to run as this machine, and exits.
//!
//! `plan` reads kubelet's files (`kubelet/`) and the `record` of the last join, and has `verdict` and `following`
//! decide. What has to be done to the disk is a list of [`Change`]s, which [`run`] makes and a dry run prints.
//!
//! In a join, `discovery` finds the cluster's address and CA, `servers` trades this machine's proof for a token, and
//! [`join`] writes the bootstrap kubeconfig. Kubelet then asks for its certificate by itself.
//!
//! A node without `--kubeapi-url` "follows the server": on every run it asks the server where the cluster is.

mod assignment;
mod change;
mod cluster;
mod config;
mod discovery;
pub mod dry_run;
mod following;
pub mod kubeadm;
mod kubelet;
mod plan;
mod record;
mod retry;
mod servers;
mod tls_files;
mod verdict;

use anyhow::{Context, Result};
use log::{debug, info, warn};

use crate::base::failure::{Failure, OrFail};
use crate::base::files;
use crate::base::time::Deadline;
use crate::identity::Prover;
use crate::kube::kubeconfig::Access;
pub use assignment::check_fits_environment_file;
use change::Change;
pub use config::Config;
use following::Destination;
use kubeadm::CriSocket;
pub use kubelet::USUAL_KUBECONFIGS;
use kubelet::{Disk, reason_to_step_aside};
use plan::Plan;
use record::Record;
use servers::Granted;

pub fn run(config: &Config) -> Result<(), Failure> {
    if let Some(why) = reason_to_step_aside(config) {
        return step_aside(config, &why);
    }
    let deadline = Deadline::after(config.timeout);
    let mut prover = (config.source.prover)(&config.identity).or_misconfigured()?;
    let plan = plan::make(config, &mut *prover, deadline)?;
    plan.at_once.iter().try_for_each(Change::make).or_give_up()?;
    let Some((record, destination)) = &plan.joined else { return join(config, plan, &mut *prover, deadline) };
    hand_over(config, record).or_give_up()?;
    let name = &record.assignment.name;
    let changes = retry::until_done(config, deadline, &mut |_| plan.upkeep(config, name, destination, deadline))?;
    changes.iter().try_for_each(Change::make).or_give_up()?;
    record::remember_cluster(config, destination);
    info!("skipped: {}", plan.why);
    Ok(())
}

fn step_aside(config: &Config, why: &str) -> Result<(), Failure> {
    tell_kubelet(config, assignment::NO_FLAGS).or_give_up()?;
    info!("skipped: {why}");
    Ok(())
}

fn join(config: &Config, mut plan: Plan, prover: &mut dyn Prover, deadline: Deadline) -> Result<(), Failure> {
    if plan.replaces_credential {
        info!("joining afresh, because {}", plan.why);
    } else {
        debug!("kubelet needs a token: {}", plan.why);
    }
    let answer = get_token(config, &plan, prover, deadline);
    if let Some(why) = reason_to_step_aside(config) {
        return step_aside(config, &why);
    }
    let (destination, socket, Granted { assignment, token, request_id }) = answer?;
    destination.refusal.iter().for_each(|refusal| warn!("{refusal}"));
    let token = token.context("the server gave no token").or_give_up()?;
    let (path, name, cluster) = (&config.bootstrap_kubeconfig, assignment.name.clone(), &destination.cluster);
    let bootstrap = cluster.bootstrap_kubeconfig(&token).or_give_up()?;

    // The files are read again, because some have been moved and the wait may have been long.
    plan.disk = Disk::read(config);
    let in_the_way = plan.in_the_way(Some((&name, cluster)))?;
    let mut for_kubeadm = kubeadm::Files::default();
    if let Some(socket) = &socket {
        socket.check_answers().unwrap_or_else(|error| warn!("{error:#}"));
        let api = || destination.reached.api(Access::parse(bootstrap.expose(), path)?);
        let node = kubeadm::Node { name: &name, socket, api: &api, deadline };
        for_kubeadm = retry::until_done(config, deadline, &mut |_| Ok(kubeadm::files_for_a_join(&node)?))?;
    }
    // All that kubelet needs goes before the token, so that it never finds a token without the rest.
    plan.changes(config, cluster, for_kubeadm)?.iter().try_for_each(Change::make).or_give_up()?;
    if config.kubelet_env.is_none() && !assignment.registration_flags().is_empty() {
        warn!("there is no --kubelet-env, so give kubelet these flags yourself:{}", assignment.registration_flags());
    }
    let machine = plan::identify(config, prover, deadline).map(|(machine, _)| machine);
    hand_over(config, &Record { machine, assignment }).or_give_up()?;
    files::replace(path, bootstrap.expose().as_bytes()).or_give_up()?;
    // The old credentials might still work, so they are moved only once the token is safely written.
    in_the_way.iter().try_for_each(Change::make).or_give_up()?;
    record::remember_cluster(config, &destination);

    let (id, path) = (token.id, path.display());
    info!("authorized as {name} (request {request_id}): wrote the token {id} to {path}; start kubelet under that name");
    Ok(())
}

/// The runtime and the cluster are settled first, so that no token is minted that kubelet could not use.
fn get_token(
    config: &Config,
    plan: &Plan,
    prover: &mut dyn Prover,
    deadline: Deadline,
) -> Result<(Destination, Option<CriSocket>, Granted), Failure> {
    let mut reader = tls_files::Reader::default();
    retry::until_done(config, deadline, &mut |earlier| {
        // This ends the wait, and the caller steps aside.
        reason_to_step_aside(config).map_or(Ok(()), |why| Err(anyhow::anyhow!(why))).or_misconfigured()?;
        let files = reader.read(config)?;
        files.check_clock(config).or_give_up()?;
        let socket = config.kubeadm.as_ref().map(|settings| settings.runtime(false)).transpose()?;
        let destination = discovery::for_a_token(config, &files, &plan.known, deadline)?;
        let outcomes = servers::round(&config.servers, Some(earlier), deadline, &mut |target| {
            servers::ask_for_token(target, config, files.for_server(), prover, socket.as_ref(), false)
        })?;
        Ok((destination, socket, servers::conclude(outcomes)?))
    })
}

/// Remembers the join, and tells kubelet its name and how to register.
fn hand_over(config: &Config, record: &Record) -> Result<()> {
    record.save(&config.state_dir);
    tell_kubelet(config, &record.assignment.environment_file(&config.bootstrap_kubeconfig))
}

fn tell_kubelet(config: &Config, variables: &str) -> Result<()> {
    config.kubelet_env.iter().try_for_each(|path| files::update(path, variables.as_bytes(), files::PRIVATE).map(drop))
}
