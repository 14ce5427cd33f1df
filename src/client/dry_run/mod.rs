//! `client --dry-run`: every step of a run as a checklist. It mints nothing and writes nothing.

mod checklist;

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};

use super::cluster::{ApiAnswer, Cluster};
use super::config::Config;
use super::discovery;
use super::following::{Destination, Known};
use super::kubeadm;
use super::kubelet::{Disk, reason_to_step_aside};
use super::plan::{self, Plan};
use super::servers::{Cause, Granted, Outcome, Target, ask_for_token, conclude, round};
use super::tls_files::TlsFiles;
use super::verdict::is_for_another_name;
use crate::base::failure::{Failure, OrFail};
use crate::base::time::{Deadline, rfc3339};
use crate::pki::ClockBehind;
use crate::protocol::{NodeName, Reason};
use checklist::Checklist;

const LONGEST_STEP: Duration = Duration::from_secs(10);
const START_OVER: &str = "to join afresh, remove kubelet's kubeconfig and kubelet-client* in its certificate folder";

/// A configuration that could not even be put together is the first line of the checklist.
pub fn run(config: Result<Config, Failure>) -> Result<(), Failure> {
    let deadline = Deadline::after(config.as_ref().map_or(Duration::ZERO, |config| config.timeout));
    let mut list = Checklist::default();
    if let Err(failure) = config.and_then(|config| check_all(&mut list, &config, deadline)) {
        list.record("configuration", Err(failure));
    }
    list.finish(deadline)
}

fn check_all(list: &mut Checklist, config: &Config, deadline: Deadline) -> Result<(), Failure> {
    if let Some(why) = reason_to_step_aside(config) {
        list.note("skip", "kubelet", &why);
        return Ok(());
    }
    let (mut prover, files) = ((config.source.prover)(&config.identity).or_misconfigured()?, TlsFiles::read(config)?);
    // A step that hangs must leave time for the others.
    let step = || deadline.within(LONGEST_STEP.min(deadline.left() / 2));

    // Everything is found out first, because the servers' answers also bear on the clock and on kubelet's name.
    let identity = prover.describe(step()).map_err(Failure::from);
    let plan = plan::make(config, &mut *prover, step());
    let joined = plan.as_ref().ok().and_then(|plan| Some((&plan.disk, &plan.joined.as_ref()?.1.cluster)));
    let cluster = check_cluster(config, &files, plan.as_ref().map_or(&Known::default(), |plan| &plan.known), step());
    let in_use = joined.map(|(disk, cluster)| check_kubelets_access(config, disk, cluster, step()));
    let has_joined = joined.is_some();
    let runtime = config.kubeadm.as_ref().map(|settings| settings.runtime(has_joined));
    let socket = runtime.as_ref().and_then(|runtime| runtime.as_ref().ok());
    let mut ask = |target: &Target| ask_for_token(target, config, files.for_server(), &mut *prover, socket, true);
    let round = identity.is_ok().then(|| round(&config.servers, None, deadline, &mut ask));
    let (identity, outcomes) = match round.transpose() {
        Ok(outcomes) => (identity, outcomes.unwrap_or_default()),
        Err(failure) => (Err(failure), Vec::new()),
    };
    let granted = outcomes.iter().find_map(|(_, outcome)| outcome.as_ref().ok()).map(|it| &it.assignment.name);

    list.record("configuration", Ok(format!("source {}; the certificate files load", config.source.name)));
    list.record("clock", check_clock(config, &files, &outcomes).or_give_up());
    let (destination, version) = cluster.as_ref().map_or((None, None), |(it, version)| (Some(it), *version));
    let report = |plan| report_plan(list, config, &plan, granted, destination.map(|it| &it.cluster), step());
    plan.and_then(report).unwrap_or_else(|failure| list.record("kubelet", Err(failure)));
    in_use.into_iter().for_each(|outcome| list.record("kubeconfig", outcome));
    kubeadm::check(runtime, has_joined).into_iter().for_each(|it| list.record("kubelet files", it.or_misconfigured()));
    if config.kubeadm.is_some() {
        kubeadm::host_warnings(version).iter().for_each(|warning| list.note("warn", "host", warning));
    }
    list.record("identity", identity.map(|enrolment| enrolment.identity.to_string()));
    report_servers(list, outcomes, has_joined);
    destination.iter().flat_map(|it| &it.refusal).for_each(|refusal| list.note("warn", "api server", refusal));
    list.record("api server", cluster.map(|(destination, _)| format!("{} answers", destination.reached)));
    Ok(())
}

fn check_clock(config: &Config, files: &TlsFiles, outcomes: &[Outcome<Granted>]) -> Result<String> {
    files.check_clock(config)?;
    let mut errors = outcomes.iter().filter_map(|(_, outcome)| outcome.as_ref().err()).map(|failure| &failure.error);
    match errors.find(|error| error.is::<ClockBehind>()) {
        Some(error) => Err(anyhow!("{error:#}")),
        None => Ok(rfc3339(SystemTime::now())),
    }
}

/// The address and CA that would go with a token, and the cluster's minor version.
fn check_cluster(
    config: &Config,
    files: &TlsFiles,
    known: &Known,
    deadline: Deadline,
) -> Result<(Destination, Option<u32>), Failure> {
    let destination = discovery::for_a_token(config, files, known, deadline)?;
    let version = destination.reached.check_answers(deadline).context("check --kubeapi-url and --kubeapi-ca");
    Ok((destination, version.or_give_up()?))
}

/// Tries the address, the CA and the certificate that kubelet would really use after this run.
fn check_kubelets_access(
    config: &Config,
    disk: &Disk,
    cluster: &Cluster,
    deadline: Deadline,
) -> Result<String, Failure> {
    match disk.try_certificate(cluster, deadline) {
        ApiAnswer::Accepted => Ok(format!("{} accepts kubelet's certificate", cluster.url)),
        ApiAnswer::Rejected => {
            Err(anyhow!("{} rejects kubelet's certificate; {START_OVER}", cluster.url)).or_misconfigured()
        }
        ApiAnswer::Missing(error) => {
            let remedy =
                if config.follows() { "" } else { "; correct that file, or unset --kubeapi-url to follow the server" };
            Err(anyhow!("kubelet uses the address and CA in its kubeconfig, and they do not work: {error:#}{remedy}"))
                .or_give_up()
        }
    }
}

fn report_plan(
    list: &mut Checklist,
    config: &Config,
    plan: &Plan,
    granted: Option<&NodeName>,
    cluster: Option<&Cluster>,
    deadline: Deadline,
) -> Result<(), Failure> {
    let (changes, after_the_token) = match &plan.joined {
        Some((record, destination)) => {
            let name = &record.assignment.name;
            if let Some(granted) = granted.filter(|granted| *granted != name) {
                return Err(anyhow!("{}; {START_OVER}", is_for_another_name(name, granted))).or_misconfigured();
            }
            list.note("ok", "kubelet", &plan.why);
            (plan.upkeep(config, name, destination, deadline)?, None)
        }
        None => {
            list.note("ok", "kubelet", &format!("needs a token: {}", plan.why));
            let changes = cluster.map(|cluster| plan.changes(config, cluster, kubeadm::Files::default()));
            (changes.transpose()?.unwrap_or_default(), plan.in_the_way(granted.zip(cluster))?)
        }
    };
    plan.at_once.iter().chain(&changes).for_each(|change| list.note("warn", "kubelet", &format!("would {change}")));
    after_the_token.iter().for_each(|change| list.note("warn", "kubelet", &format!("would then {change}")));
    Ok(())
}

fn report_servers(list: &mut Checklist, outcomes: Vec<Outcome<Granted>>, has_joined: bool) {
    if outcomes.is_empty() {
        return list.note("skip", "decision", &"there is no proof to send");
    }
    let causes: Vec<_> = outcomes.iter().map(|(_, outcome)| outcome.as_ref().err().map(|it| it.cause)).collect();
    // A join needs only one server that answers.
    let silence = if causes.iter().all(|cause| *cause == Some(Cause::NoAnswer)) { "FAIL" } else { "warn" };
    let name_in_use = Cause::Conflict(Some(Reason::NameInUse));
    for (target, outcome) in &outcomes {
        let answers = format!("{}{} answers", target.server, target.at());
        match outcome {
            Ok(granted) => list.note("ok", "server", &format!("{answers} (request {})", granted.request_id)),
            Err(it) if it.cause == Cause::NoAnswer => list.note(silence, "server", &it.error),
            Err(it) if it.cause != name_in_use && causes.contains(&None) => list.note("warn", "server", &it.error),
            Err(_) => list.note("ok", "server", &answers),
        }
    }
    let is_expected = has_joined && causes.contains(&Some(name_in_use));
    let decision = match conclude(outcomes) {
        Ok(Granted { assignment, .. }) => {
            Ok(format!("would grant a token for the name {}{}", assignment.name, assignment.registration_flags()))
        }
        Err(_) if is_expected => Ok("name-in-use, as expected of a node that has joined".to_owned()),
        Err(failure) => Err(failure),
    };
    list.record("decision", decision);
}
