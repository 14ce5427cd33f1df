//! `client --dry-run`: every step of a run as a checklist. It mints nothing and writes nothing.

mod checklist;

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};

use super::change::Change;
use super::cluster::{ApiAnswer, Cluster};
use super::config::Config;
use super::discovery;
use super::following::{Destination, Known};
use super::kubeadm;
use super::kubelet::{Disk, reason_to_step_aside};
use super::plan::{self, Joined, Next, Plan};
use super::servers::{AttemptFailure, Granted, Outcome, Round, ask_for_token, conclude};
use super::tls_files::TlsFiles;
use super::verdict::is_for_another_name;
use crate::base::failure::{Failure, OrFail};
use crate::base::time::{Deadline, rfc3339};
use crate::pki::ClockBehind;
use crate::protocol::{NodeName, Reason};
use checklist::Checklist;

const LONGEST_STEP: Duration = Duration::from_secs(10);
const START_OVER: &str = "to join afresh, remove kubelet's kubeconfig and kubelet-client* in its certificate folder";

/// For a configuration that could not even be put together.
pub fn report_configuration(failure: Failure) -> Result<(), Failure> {
    let mut list = Checklist::default();
    list.record("configuration", Err(failure));
    list.finish(Deadline::after(Duration::ZERO))
}

pub fn run(config: &Config) -> Result<(), Failure> {
    let deadline = Deadline::after(config.timeout);
    let mut list = Checklist::default();
    if let Some(why) = reason_to_step_aside(config) {
        list.note("skip", "kubelet", &why);
        return list.finish(deadline);
    }
    let prover = (config.source.prover)(&config.identity).or_misconfigured();
    let (mut prover, files) = match prover.and_then(|prover| Ok((prover, TlsFiles::read(config)?))) {
        Ok(loaded) => loaded,
        Err(failure) => return report_configuration(failure),
    };
    // A step that hangs must leave time for the others.
    let step = || deadline.within(LONGEST_STEP.min(deadline.left() / 2));

    // Everything is found out first, because the servers' answers also bear on the clock and on kubelet's name.
    let identity = prover.describe(step()).map_err(Failure::from);
    let plan = plan::make(config, &mut *prover, step());
    let joined = plan.as_ref().ok().and_then(|(plan, next)| match next {
        Next::Skip(joined) => Some((&plan.disk, joined)),
        Next::Join(_) => None,
    });
    let cluster =
        check_cluster(config, &files, plan.as_ref().map_or(&Known::default(), |(plan, _)| &plan.known), step());
    let in_use = joined.map(|(disk, joined)| check_kubelets_access(config, disk, joined, step()));
    let has_joined = joined.is_some();
    let runtime = config.kubeadm.as_ref().map(|settings| settings.runtime(has_joined));
    let socket = runtime.as_ref().and_then(|runtime| runtime.as_ref().ok());
    let round = identity.is_ok().then(|| {
        Round { servers: &config.servers, deadline }
            .ask_all(&mut |target| ask_for_token(target, config, files.for_server(), &mut *prover, socket, true))
    });
    let (identity, outcomes) = match round.transpose() {
        Ok(outcomes) => (identity, outcomes.unwrap_or_default()),
        Err(failure) => (Err(failure), Vec::new()),
    };
    let granted = outcomes.iter().find_map(|(_, outcome)| outcome.as_ref().ok()).map(|it| &it.assignment.name);

    list.record("configuration", Ok(format!("source {}; the certificate files load", config.source.name)));
    list.record("clock", check_clock(config, &files, &outcomes).or_give_up());
    let (destination, version) = cluster.as_ref().map_or((None, None), |(it, version)| (Some(it), *version));
    let report = |plan| report_plan(&mut list, config, &plan, granted, destination.map(|it| &it.cluster), step());
    plan.and_then(report).unwrap_or_else(|failure| list.record("kubelet", Err(failure)));
    in_use.into_iter().for_each(|outcome| list.record("kubeconfig", outcome));
    kubeadm::check(runtime, has_joined).into_iter().for_each(|it| list.record("kubelet files", it.or_misconfigured()));
    if config.kubeadm.is_some() {
        kubeadm::host_warnings(version).iter().for_each(|warning| list.note("warn", "host", warning));
    }
    list.record("identity", identity.map(|enrolment| enrolment.identity.to_string()));
    report_servers(&mut list, outcomes, has_joined);
    destination.iter().flat_map(|it| &it.refusal).for_each(|refusal| list.note("warn", "api server", refusal));
    list.record("api server", cluster.map(|(destination, _)| format!("{} answers", destination.reached)));
    list.finish(deadline)
}

fn check_clock(config: &Config, files: &TlsFiles, outcomes: &[Outcome<Granted>]) -> Result<String> {
    files.check_clock(config)?;
    let mut errors = outcomes.iter().filter_map(|(_, outcome)| outcome.as_ref().err()).map(AttemptFailure::error);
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
fn check_kubelets_access(config: &Config, disk: &Disk, joined: &Joined, deadline: Deadline) -> Result<String, Failure> {
    let (path, cluster) = (joined.kubeconfig.display(), &joined.destination.cluster);
    match disk.try_certificate(cluster, deadline) {
        ApiAnswer::Accepted => Ok(format!("{} accepts kubelet's certificate", cluster.url)),
        ApiAnswer::Rejected => {
            Err(anyhow!("{} rejects kubelet's certificate; {START_OVER}", cluster.url)).or_misconfigured()
        }
        ApiAnswer::Missing(error) => {
            let remedy =
                if config.follows() { "" } else { "; correct that file, or unset --kubeapi-url to follow the server" };
            Err(anyhow!("kubelet uses the address and CA in {path}, and they do not work: {error:#}{remedy}"))
                .or_give_up()
        }
    }
}

fn report_plan(
    list: &mut Checklist,
    config: &Config,
    (plan, next): &(Plan, Next),
    granted: Option<&NodeName>,
    cluster: Option<&Cluster>,
    deadline: Deadline,
) -> Result<(), Failure> {
    let (changes, after_the_token) = match next {
        Next::Join(need) => {
            list.note("ok", "kubelet", &format!("needs a token: {}", need.why));
            need.unused_token.iter().for_each(|warning| list.note("warn", "kubelet", warning));
            let changes = cluster.map(|cluster| need.changes(config, plan, cluster, kubeadm::Files::default()));
            (changes.transpose().or_give_up()?.unwrap_or_default(), need.in_the_way(&plan.disk, granted, cluster)?)
        }
        Next::Skip(joined) => {
            let name = &joined.record.assignment.name;
            if let Some(granted) = granted.filter(|granted| *granted != name) {
                return Err(anyhow!("{}; {START_OVER}", is_for_another_name(name, granted))).or_misconfigured();
            }
            list.note("ok", "kubelet", joined);
            (joined.changes(config, &plan.disk, deadline)?, None)
        }
    };
    let mut would = |when: &str, change: &Change| list.note("warn", "kubelet", &format!("would {when}{change}"));
    plan.at_once.iter().chain(&changes).for_each(|change| would("", change));
    after_the_token.iter().for_each(|change| would("then ", change));
    Ok(())
}

fn report_servers(list: &mut Checklist, outcomes: Vec<Outcome<Granted>>, has_joined: bool) {
    if outcomes.is_empty() {
        return list.note("skip", "decision", &"there is no proof to send");
    }
    let any_answered = outcomes.iter().any(|(_, outcome)| !matches!(outcome, Err(AttemptFailure::NoAnswer(_))));
    let any_granted = outcomes.iter().any(|(_, outcome)| outcome.is_ok());
    let mut name_is_in_use = false;
    for (target, outcome) in &outcomes {
        match outcome {
            Ok(granted) => list.note("ok", "server", &format!("{target} answers (request {})", granted.request_id)),
            // A join needs only one server that answers.
            Err(AttemptFailure::NoAnswer(error)) => {
                list.note(if any_answered { "warn" } else { "FAIL" }, "server", error)
            }
            Err(AttemptFailure::NotNow { reason: Some(Reason::NameInUse), .. }) => {
                name_is_in_use = true;
                list.note("ok", "server", &format!("{target} answers"));
            }
            Err(failure) if any_granted => list.note("warn", "server", failure.error()),
            Err(_) => list.note("ok", "server", &format!("{target} answers")),
        }
    }
    let decision = match conclude(outcomes) {
        Ok(Granted { assignment, .. }) => {
            Ok(format!("would grant a token for the name {}{}", assignment.name, assignment.registration_flags()))
        }
        Err(_) if has_joined && name_is_in_use => Ok("name-in-use, as expected of a node that has joined".to_owned()),
        Err(failure) => Err(failure),
    };
    list.record("decision", decision);
}
