//! One round over every address of every server.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::anyhow;

use super::attempt::{AttemptFailure, Cause, Target};
use crate::base::failure::{Failure, FailureKind, OrFail};
use crate::base::time::Deadline;
use crate::net::{BaseUrl, HandshakeFailed, ProxyRules, resolve};

const DNS_TIMEOUT: Duration = Duration::from_secs(12);

pub type Outcome<'a, T> = (Target<'a>, Result<T, AttemptFailure>);

/// What one round tells the next.
#[derive(Default)]
pub struct EarlierRounds {
    /// The longest pause that a server asked for.
    pub retry_after: Duration,
    /// How many rounds a 409 has ended. Each moves the start of the list on by one, so that a replica
    /// with a wrong clock or an old machines file cannot keep a machine out for ever.
    conflicts: usize,
}

/// Ends at the first success. It also ends at the first 409, because the other replicas would say the same, and each
/// answer may cost calls to a cloud. A dry run reports on every address, and so has no `earlier` rounds and asks all.
pub fn round<'a, T>(
    servers: &'a [BaseUrl],
    mut earlier: Option<&mut EarlierRounds>,
    deadline: Deadline,
    attempt: &mut dyn FnMut(&Target) -> Result<T, AttemptFailure>,
) -> Result<Vec<Outcome<'a, T>>, Failure> {
    let (count, shift) = (servers.len(), earlier.as_ref().map_or(0, |earlier| earlier.conflicts));
    let mut outcomes = Vec::new();
    for (index, server) in servers.iter().cycle().skip(shift).take(count).enumerate() {
        // Each gets a share of the time left, so that a silent one cannot use up the others' turn.
        let share = || deadline.left() / (count - index) as u32;
        let addresses = addresses_of(server, deadline.within(share().min(DNS_TIMEOUT)))?.unwrap_or_else(|error| {
            let target = Target { server, address: None, patience: Duration::ZERO, deadline };
            outcomes.push((target, Err(Cause::NoAnswer.with(error))));
            Vec::new()
        });
        let patience = share() / addresses.len().max(1) as u32;
        for &address in addresses.iter().cycle().skip(shift / count).take(addresses.len()) {
            let target = Target { server, address, patience, deadline };
            let (cause, retry_after, outcome) = match attempt(&target) {
                Ok(answer) => (None, Duration::ZERO, Ok(answer)),
                Err(AttemptFailure { cause: Cause::NoProof(kind), error, .. }) => return Err(kind.because(error)),
                Err(failure) => (Some(failure.cause), failure.retry_after, Err(failure)),
            };
            outcomes.push((target, outcome));
            let Some(earlier) = &mut earlier else { continue };
            earlier.retry_after = earlier.retry_after.max(retry_after);
            if matches!(cause, None | Some(Cause::Conflict(_))) {
                earlier.conflicts += usize::from(cause.is_some());
                return Ok(outcomes);
            }
        }
    }
    Ok(outcomes)
}

/// The outer error is a wrong proxy setting. The inner one is from DNS, which may work later.
fn addresses_of(server: &BaseUrl, deadline: Deadline) -> Result<anyhow::Result<Vec<Option<SocketAddr>>>, Failure> {
    if ProxyRules::from_environment().proxy_for(server).or_misconfigured()?.is_some() {
        return Ok(Ok(vec![None]));
    }
    Ok(resolve(server, deadline).map(|addresses| addresses.into_iter().map(Some).collect()))
}

/// The first success, or else one failure for all. A refusal is for good only if every server that answered said so.
pub fn conclude<T>(outcomes: Vec<Outcome<T>>) -> Result<T, Failure> {
    let (mut answers, mut silences) = (Vec::new(), Vec::new());
    let (mut all_refused, mut any_reached) = (true, false);
    for (target, outcome) in outcomes {
        let AttemptFailure { cause, error, .. } = match outcome {
            Ok(answer) => return Ok(answer),
            Err(failure) => failure,
        };
        any_reached |= error.is::<HandshakeFailed>();
        all_refused &= matches!(cause, Cause::Refused | Cause::NoAnswer);
        let at = target.at().strip_prefix(' ').map(|at| format!(" [{at}]")).unwrap_or_default();
        if cause == Cause::NoAnswer { &mut silences } else { &mut answers }.push(format!("{error:#}{at}"));
    }
    if answers.is_empty() {
        // A failed handshake comes with advice of its own.
        let advice =
            if any_reached { "" } else { "; no server answered, so check --node-url, the network and the server" };
        return Err(anyhow!("{}{advice}", silences.join(" | "))).or_give_up();
    }
    answers.append(&mut silences);
    Err(if all_refused { FailureKind::Refused } else { FailureKind::GaveUp }.because(anyhow!(answers.join(" | "))))
}
