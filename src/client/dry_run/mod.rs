//! `client --dry-run`: every step of a run as a checklist. It mints nothing and writes nothing.

mod checklist;

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};

use super::cluster::{Cluster, Reception};
use super::config::Config;
use super::discovery;
use super::kubeadm;
use super::kubelet::{Disk, Move};
use super::plan::{self, Joined, Next, Plan};
use super::servers::{Granted, Outcome, Round, Setback, ask_for_token, conclude};
use super::tls_files::TlsFiles;
use super::verdict::is_for_another_name;
use crate::base::failure::{Failure, FailureKind, OrFail};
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
    let (disk, joined) = match &plan {
        Ok(Plan { disk, next: Next::Skip(joined), .. }) => (Some(disk), Some(&**joined)),
        Ok(Plan { disk, .. }) => (Some(disk), None),
        Err(_) => (None, None),
    };
    let cluster = check_cluster(config, &files, disk.and_then(Disk::cluster), step());
    let in_use = disk.zip(joined).map(|(disk, joined)| check_kubelets_access(config, disk, joined, step()));
    let api = disk.zip(joined).and_then(|(disk, joined)| joined.cluster.api(disk.access().ok()?).ok());
    let node = joined.zip(api.as_ref()).map(|(joined, api)| joined.for_kubeadm(api, step()));
    let kubelet_files = kubeadm::check(config.kubeadm.as_ref(), node.as_ref());
    let round = identity.is_ok().then(|| {
        Round { servers: &config.servers, deadline }
            .ask_all(&mut |target| ask_for_token(target, config, files.for_server(), &mut *prover, true))
    });
    let (identity, outcomes) = match round.transpose() {
        Ok(outcomes) => (identity, outcomes.unwrap_or_default()),
        Err(failure) => (Err(failure), Vec::new()),
    };
    let granted = outcomes.iter().find_map(|(_, outcome)| outcome.as_ref().ok()).map(|it| &it.assignment.name);

    let mut list = Checklist::default();
    list.record("configuration", Ok(format!("source {}; the certificate files load", config.source.name)));
    list.record("clock", check_clock(config, &files, &outcomes).or_give_up());
    let has_joined = joined.is_some();
    match plan {
        Ok(plan) => report_plan(&mut list, &plan, granted, cluster.as_ref().ok()),
        Err(failure) => list.record("kubelet", Err(failure)),
    }
    in_use.into_iter().for_each(|outcome| list.record("kubeconfig", outcome));
    kubelet_files.into_iter().for_each(|outcome| list.record("kubelet files", outcome.or_misconfigured()));
    list.record("identity", identity.map(|enrolment| enrolment.identity.to_string()));
    report_servers(&mut list, outcomes, has_joined);
    list.record("api server", cluster.map(|cluster| format!("{cluster} answers")));
    list.finish(deadline)
}

fn check_clock(config: &Config, files: &TlsFiles, outcomes: &[Outcome<Granted>]) -> Result<String> {
    files.check_clock(config)?;
    let mut errors = outcomes.iter().filter_map(|(_, outcome)| outcome.as_ref().err()).map(Setback::error);
    match errors.find(|error| error.is::<ClockBehind>()) {
        Some(error) => Err(anyhow!("{error:#}")),
        None => Ok(rfc3339(SystemTime::now())),
    }
}

/// The address and CA that would go with a token.
fn check_cluster(
    config: &Config,
    files: &TlsFiles,
    own: Option<Cluster>,
    deadline: Deadline,
) -> Result<Cluster, Failure> {
    let cluster = discovery::cluster_to_join(config, files, own.as_ref(), deadline)?;
    // An address from the server has answered already.
    if let Some(ca) = config.api_ca.as_ref().filter(|_| !config.follows()) {
        let remedy = || format!("check --kubeapi-url and --kubeapi-ca ({})", ca.display());
        cluster.check_answers(deadline).with_context(remedy).or_give_up()?;
    }
    Ok(cluster)
}

/// Tries the address, the CA and the certificate that kubelet would really use after this run.
fn check_kubelets_access(config: &Config, disk: &Disk, joined: &Joined, deadline: Deadline) -> Result<String, Failure> {
    let (path, cluster) = (joined.kubeconfig.display(), &joined.cluster);
    match cluster.try_certificate(disk.access(), deadline) {
        Reception::Accepted => Ok(format!("{} accepts kubelet's certificate", cluster.url)),
        Reception::Rejected => {
            Err(anyhow!("{} rejects kubelet's certificate; {START_OVER}", cluster.url)).or_misconfigured()
        }
        Reception::NoAnswer(error) => {
            let remedy =
                if config.follows() { "" } else { "; correct that file, or unset --kubeapi-url to follow the server" };
            Err(anyhow!("kubelet uses the address and CA in {path}, and they do not work: {error:#}{remedy}"))
                .or_give_up()
        }
    }
}

fn report_plan(list: &mut Checklist, plan: &Plan, granted: Option<&NodeName>, cluster: Option<&Cluster>) {
    let standing = match &plan.next {
        Next::Join(need) => Ok(format!("needs a token: {}", need.why)),
        Next::Skip(joined) => match (&joined.record.assignment.name, granted) {
            (name, Some(granted)) if name != granted => {
                let problem = is_for_another_name(name, granted);
                Err(FailureKind::WrongConfiguration.because(anyhow!("{problem}; {START_OVER}")))
            }
            _ => Ok(joined.to_string()),
        },
    };
    list.record("kubelet", standing);

    let mut would = |text: String| list.note("warn", "kubelet", &format_args!("would {text}"));
    plan.move_at_once.iter().for_each(|it| would(format!("move aside {it}")));
    if plan.is_clone {
        return;
    }
    plan.disk.cert_dir.unlinked.iter().for_each(|path| would(format!("make {} a link, for renewals", path.display())));
    let later: Option<Move> = match &plan.next {
        Next::Join(need) => need.in_the_way(&plan.disk, granted, cluster),
        Next::Skip(joined) => {
            if joined.cluster_is_new {
                would(format!("update {} to {}", joined.kubeconfig.display(), joined.cluster));
            }
            joined.outdated_serving_pair(&plan.disk)
        }
    };
    later.iter().for_each(|it| would(format!("then move aside {it}")));
}

fn report_servers(list: &mut Checklist, outcomes: Vec<Outcome<Granted>>, has_joined: bool) {
    if outcomes.is_empty() {
        return list.note("skip", "decision", &"there is no proof to send");
    }
    let any_answered = outcomes.iter().any(|(_, outcome)| !matches!(outcome, Err(Setback::NoAnswer(_))));
    let any_granted = outcomes.iter().any(|(_, outcome)| outcome.is_ok());
    let mut name_is_in_use = false;
    for (target, outcome) in &outcomes {
        match outcome {
            Ok(granted) => list.note("ok", "server", &format!("{target} answers (request {})", granted.request_id)),
            // A join needs only one server that answers.
            Err(Setback::NoAnswer(error)) => list.note(if any_answered { "warn" } else { "FAIL" }, "server", error),
            Err(Setback::NotNow { reason: Some(Reason::NameInUse), .. }) => {
                name_is_in_use = true;
                list.note("ok", "server", &format!("{target} answers"));
            }
            Err(setback) if any_granted => list.note("warn", "server", setback.error()),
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
