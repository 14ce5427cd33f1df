//! Repeats a round until it succeeds, fails for good, or the time is up.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use log::{debug, warn};

use super::config::Config;
use super::servers::EarlierRounds;
use crate::base::failure::{Failure, FailureKind, OrFail};
use crate::base::text::is_repetition;
use crate::base::time::{Backoff, Deadline};

/// The last pause ends this long before the deadline, to leave time for one more round.
const LAST_ROUND: Duration = Duration::from_secs(1);
/// A failure that does not change is logged again after this long.
const REMIND_AFTER: Duration = Duration::from_secs(30);
/// A machine that returns is refused until its Lease has run out. This is longer, so that it is not late then.
const SLOW_DOWN_AFTER: Duration = Duration::from_secs(60);
const SLOWEST_INTERVAL: Duration = Duration::from_secs(30);

pub fn until_done<T>(
    config: &Config,
    deadline: Deadline,
    round: &mut dyn FnMut(&mut EarlierRounds) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let (started, mut backoff, mut earlier) =
        (Instant::now(), Backoff::up_to(config.interval), EarlierRounds::default());
    let mut logged: Option<(String, Deadline)> = None;
    let mut previous_message = None;
    let mut is_last = false;
    loop {
        let failure = match round(&mut earlier) {
            Ok(done) => return Ok(done),
            Err(failure) if failure.kind == FailureKind::GaveUp => failure,
            Err(failure) => return Err(failure),
        };
        // A round that the deadline cut short says only that it timed out, so the one before it is reported.
        let message = previous_message.filter(|_| deadline.passed()).unwrap_or_else(|| format!("{:#}", failure.error));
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
        previous_message = Some(message);

        let pause = backoff.next_pause_from(std::mem::take(&mut earlier.retry_after)).min(config.interval);
        let pause = pause.mul_f64(slowdown(config.interval, started.elapsed()));
        let longest = deadline.left().saturating_sub(LAST_ROUND.min(config.timeout / 4));
        is_last = pause >= longest;
        thread::sleep(pause.min(longest));
    }
}

/// A machine that has waited for a minute is probably waiting for a person, and each of its rounds is a
/// line in the audit log. So from then on the longest pause grows to a tenth of the time waited.
fn slowdown(interval: Duration, waited: Duration) -> f64 {
    if waited < SLOW_DOWN_AFTER {
        return 1.0;
    }
    (waited / 10).min(SLOWEST_INTERVAL).div_duration_f64(interval).max(1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_pause_grows_after_a_minute() {
        for (interval, waited, longest) in
            [(3, 0, 3), (3, 59, 3), (3, 60, 6), (3, 150, 15), (3, 300, 30), (3, 9000, 30), (10, 60, 10), (90, 900, 90)]
        {
            let interval = Duration::from_secs(interval);
            let slowed = interval.mul_f64(slowdown(interval, Duration::from_secs(waited)));
            assert_eq!(slowed, Duration::from_secs(longest), "{interval:?} after {waited} s");
        }
    }
}
