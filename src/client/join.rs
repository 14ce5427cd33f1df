//! Rounds over every server and address, until a token, a refusal for good, or the deadline.

use std::thread;
use std::time::Duration;

use anyhow::anyhow;
use log::{debug, warn};

use super::Config;
use super::attempt::{Attempt, Granted, Setback, Target};
use super::trust::TlsFiles;
use crate::base::failure::{Failure, FailureKind, OrFail};
use crate::base::files::TIME_TO_BE_WRITTEN;
use crate::base::text::is_repetition;
use crate::base::time::{Backoff, Deadline};
use crate::identity::Verifier;
use crate::net::{BaseUrl, HandshakeFailed, ProxyRules, resolve};

const DNS_TIMEOUT: Duration = Duration::from_secs(12);
/// What is kept back for one last round.
const LAST_ROUND: Duration = Duration::from_secs(1);
/// A failure that does not change is logged again after this long.
const REMIND_AFTER: Duration = Duration::from_secs(30);

pub type Outcome<'a> = (Target<'a>, Result<Granted, Setback>);

pub fn until_granted(
    config: &Config,
    verifier: &mut dyn Verifier,
    deadline: Deadline,
) -> Result<(Granted, TlsFiles), Failure> {
    let mut backoff = Backoff::up_to(config.interval);
    let mut logged: Option<(String, Deadline)> = None;
    let mut trouble = None;
    let mut is_last = false;
    let mut being_written = None;
    loop {
        let mut retry_after = Duration::ZERO;
        let failure = match read_files(config, &mut being_written)
            .and_then(|files| try_once(config, files, verifier, deadline, &mut retry_after))
        {
            Ok(done) => return Ok(done),
            Err(failure) if failure.kind == FailureKind::GaveUp => failure,
            Err(failure) => return Err(failure),
        };
        // A round that the deadline cut short says less than the one before it.
        let message = trouble.take().filter(|_| deadline.passed()).unwrap_or_else(|| format!("{:#}", failure.error));
        if is_last || deadline.passed() {
            thread::sleep(deadline.left());
            return Err(anyhow!("after {}: {message}", humantime::format_duration(config.timeout))).or_give_up();
        }
        if logged.as_ref().is_some_and(|(last, until)| is_repetition(last, &message) && !until.passed()) {
            debug!("will retry: {message}");
        } else {
            warn!("will retry: {message}");
            logged = Some((message.clone(), Deadline::after(REMIND_AFTER)));
        }
        trouble = Some(message);

        let pause = backoff.next_pause_from(retry_after).min(config.interval);
        let longest = deadline.left().saturating_sub(LAST_ROUND.min(config.timeout / 4));
        is_last = pause >= longest;
        thread::sleep(pause.min(longest));
    }
}

/// A file that was missing in the last round gets a moment to become valid.
fn read_files(config: &Config, being_written: &mut Option<Deadline>) -> Result<TlsFiles, Failure> {
    TlsFiles::read(config).map_err(|failure| {
        if failure.kind == FailureKind::GaveUp {
            *being_written = Some(Deadline::after(config.interval + TIME_TO_BE_WRITTEN));
        }
        let may_pass = being_written.is_some_and(|until| !until.passed());
        if may_pass { FailureKind::GaveUp.because(failure.error) } else { failure }
    })
}

fn try_once(
    config: &Config,
    files: TlsFiles,
    verifier: &mut dyn Verifier,
    deadline: Deadline,
    asked_pause: &mut Duration,
) -> Result<(Granted, TlsFiles), Failure> {
    files.check_clock(config).or_give_up()?;
    let outcomes = round(&Attempt { config, files: &files, dry_run: false }, verifier, deadline)?;
    for (_, outcome) in &outcomes {
        if let Err(Setback::NotNow { retry_after, .. }) = outcome {
            *asked_pause = (*asked_pause).max(*retry_after);
        }
    }
    Ok((verdict(outcomes)?, files))
}

/// Tries each address of each server, up to the first token. A dry run tries them all.
pub fn round<'a>(
    attempt: &Attempt<'a>,
    verifier: &mut dyn Verifier,
    deadline: Deadline,
) -> Result<Vec<Outcome<'a>>, Failure> {
    let servers = &attempt.config.servers;
    let mut outcomes = Vec::new();
    for (index, server) in servers.iter().enumerate() {
        // Each gets a share of the time left, so that a silent one cannot use up the others' turn.
        let share = || deadline.left() / (servers.len() - index) as u32;
        let targets = match targets(server, deadline.within(share().min(DNS_TIMEOUT)))? {
            Ok(targets) => targets,
            Err(error) => {
                outcomes.push((Target { server, address: None }, Err(Setback::NoAnswer(error))));
                continue;
            }
        };
        let patience = share() / targets.len().max(1) as u32;
        for target in targets {
            let outcome = match attempt.run(&target, verifier, patience, deadline) {
                Err(Setback::NoProof(failure)) => return Err(failure),
                outcome => outcome,
            };
            let is_done = outcome.is_ok() && !attempt.dry_run;
            outcomes.push((target, outcome));
            if is_done {
                return Ok(outcomes);
            }
        }
    }
    Ok(outcomes)
}

/// The inner error is DNS's, which may work later.
fn targets(server: &BaseUrl, deadline: Deadline) -> Result<anyhow::Result<Vec<Target<'_>>>, Failure> {
    if ProxyRules::from_environment().proxy_for(server).or_misconfigured()?.is_some() {
        return Ok(Ok(vec![Target { server, address: None }]));
    }
    let target = |address| Target { server, address: Some(address) };
    Ok(resolve(server, deadline).map(|addresses| addresses.into_iter().map(target).collect()))
}

/// A refusal is for good only if every server that answered said so.
pub fn verdict(outcomes: Vec<Outcome>) -> Result<Granted, Failure> {
    let (mut answers, mut silences) = (Vec::new(), Vec::new());
    let (mut all_refused, mut any_reached) = (true, false);
    for (target, outcome) in outcomes {
        let setback = match outcome {
            Ok(granted) => return Ok(granted),
            Err(setback) => setback,
        };
        let at = target.resolved().map(|address| format!(" [at {}]", address.ip())).unwrap_or_default();
        let message = format!("{:#}{at}", setback.error());
        any_reached |= setback.error().is::<HandshakeFailed>();
        all_refused &= !matches!(setback, Setback::NotNow { .. });
        if matches!(setback, Setback::NoAnswer(_)) { &mut silences } else { &mut answers }.push(message);
    }
    if answers.is_empty() {
        // A failed handshake comes with advice of its own.
        let advice =
            if any_reached { "" } else { "; no server answered, so check --node-url, the network and the server" };
        return Err(FailureKind::GaveUp.because(anyhow!("{}{advice}", silences.join(" | "))));
    }
    answers.append(&mut silences);
    Err(if all_refused { FailureKind::Refused } else { FailureKind::GaveUp }.because(anyhow!(answers.join(" | "))))
}
