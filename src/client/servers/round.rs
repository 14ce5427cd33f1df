//! One round over every address of every server.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::anyhow;

use super::attempt::{AttemptFailure, Target};
use crate::base::failure::{Failure, FailureKind, OrFail};
use crate::base::time::Deadline;
use crate::net::{BaseUrl, HandshakeFailed, ProxyRules, resolve};

const DNS_TIMEOUT: Duration = Duration::from_secs(12);

pub type Outcome<'a, T> = (Target<'a>, Result<T, AttemptFailure>);
type Attempt<'a, T> = &'a mut dyn FnMut(&Target) -> Result<T, AttemptFailure>;

/// What one round tells the next.
#[derive(Default)]
pub struct EarlierRounds {
    /// The longest pause that a server asked for.
    pub retry_after: Duration,
    /// How many rounds a 409 has ended. Each moves the start of the list on by one, so that a replica
    /// with a wrong clock or an old machines file cannot keep a machine out for ever.
    conflicts: usize,
}

pub struct Round<'a> {
    pub servers: &'a [BaseUrl],
    pub deadline: Deadline,
}

impl<'a> Round<'a> {
    /// Ends at the first success. It also ends at the first 409, because the other replicas would say
    /// the same, and each answer may cost calls to a cloud.
    pub fn until_answered<T>(&self, earlier: &mut EarlierRounds, attempt: Attempt<T>) -> Result<T, Failure> {
        let outcomes = self.run(earlier.conflicts, false, attempt)?;
        for (_, outcome) in &outcomes {
            if let Err(AttemptFailure::NotNow { retry_after, is_conflict, .. }) = outcome {
                earlier.retry_after = earlier.retry_after.max(*retry_after);
                earlier.conflicts += usize::from(*is_conflict);
            }
        }
        conclude(outcomes)
    }

    /// For the dry run, which reports on every address.
    pub fn ask_all<T>(&self, attempt: Attempt<T>) -> Result<Vec<Outcome<'a, T>>, Failure> {
        self.run(0, true, attempt)
    }

    fn run<T>(&self, shift: usize, asks_all: bool, attempt: Attempt<T>) -> Result<Vec<Outcome<'a, T>>, Failure> {
        let (count, deadline) = (self.servers.len(), self.deadline);
        let mut outcomes = Vec::new();
        for (index, server) in self.servers.iter().cycle().skip(shift).take(count).enumerate() {
            // Each gets a share of the time left, so that a silent one cannot use up the others' turn.
            let share = || deadline.left() / (count - index) as u32;
            let addresses = match addresses_of(server, deadline.within(share().min(DNS_TIMEOUT)))? {
                Ok(addresses) => addresses,
                Err(error) => {
                    let target = Target { server, address: None, patience: Duration::ZERO, deadline };
                    outcomes.push((target, Err(AttemptFailure::NoAnswer(error))));
                    continue;
                }
            };
            let patience = share() / addresses.len().max(1) as u32;
            for &address in addresses.iter().cycle().skip(shift / count).take(addresses.len()) {
                let target = Target { server, address, patience, deadline };
                let outcome = match attempt(&target) {
                    Err(AttemptFailure::NoProof(failure)) => return Err(failure),
                    outcome => outcome,
                };
                let ends_the_round = matches!(outcome, Ok(_) | Err(AttemptFailure::NotNow { is_conflict: true, .. }));
                outcomes.push((target, outcome));
                if ends_the_round && !asks_all {
                    return Ok(outcomes);
                }
            }
        }
        Ok(outcomes)
    }
}

/// The outer error is a wrong proxy setting. The inner one is from DNS, which may work later.
fn addresses_of(server: &BaseUrl, deadline: Deadline) -> Result<anyhow::Result<Vec<Option<SocketAddr>>>, Failure> {
    if ProxyRules::from_environment().proxy_for(server).or_misconfigured()?.is_some() {
        return Ok(Ok(vec![None]));
    }
    Ok(resolve(server, deadline).map(|addresses| addresses.into_iter().map(Some).collect()))
}

/// The first success, or else all the failures in one failure.
pub fn conclude<T>(outcomes: Vec<Outcome<T>>) -> Result<T, Failure> {
    let mut failures = Vec::new();
    for (target, outcome) in outcomes {
        match outcome {
            Ok(answer) => return Ok(answer),
            Err(failure) => failures.push((target, failure)),
        }
    }
    Err(sum_up(&failures))
}

/// A refusal is for good only if every server that answered said so.
fn sum_up(failures: &[(Target, AttemptFailure)]) -> Failure {
    let (mut answers, mut silences) = (Vec::new(), Vec::new());
    let (mut all_refused, mut any_reached) = (true, false);
    for (target, failure) in failures {
        let at = target.resolved().map(|address| format!(" [at {}]", address.ip())).unwrap_or_default();
        let message = format!("{:#}{at}", failure.error());
        any_reached |= failure.error().is::<HandshakeFailed>();
        all_refused &= !matches!(failure, AttemptFailure::NotNow { .. });
        if matches!(failure, AttemptFailure::NoAnswer(_)) { &mut silences } else { &mut answers }.push(message);
    }
    if answers.is_empty() {
        // A failed handshake comes with advice of its own.
        let advice =
            if any_reached { "" } else { "; no server answered, so check --node-url, the network and the server" };
        return FailureKind::GaveUp.because(anyhow!("{}{advice}", silences.join(" | ")));
    }
    answers.append(&mut silences);
    if all_refused { FailureKind::Refused } else { FailureKind::GaveUp }.because(anyhow!(answers.join(" | ")))
}
