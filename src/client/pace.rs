//! When a node that has not got its answer may use the network again.
//!
//! A machine can wait for weeks to be enrolled, on a metered link. Meanwhile the client gives up every few minutes, and
//! systemd starts it again. So the pace is kept in a file in memory, and each run goes on where the last one stopped.

use std::path::{Path, PathBuf};
use std::time::Duration;

use log::debug;
use serde::{Deserialize, Serialize};

use super::servers::EarlierRounds;
use crate::base::files;
use crate::base::text::from_json;
use crate::base::time::{doubled, time_since_boot, up_to};

const FILE: &str = "waiting.json";
const FIRST_PAUSE: Duration = Duration::from_millis(200);
/// A machine that has lost its disk is refused until Kubernetes gives up on its old kubelet, which takes less than
/// this. A machine that waits longer is waiting for a person.
const TIME_TO_RETURN: Duration = Duration::from_secs(75);
const FIRST_HOUR: Duration = Duration::from_secs(3600);
/// With the ten seconds that systemd leaves between two runs, a machine joins within 30 seconds of its enrolment.
const LONGEST_PAUSE_IN_FIRST_HOUR: Duration = Duration::from_secs(18);
/// After the first hour, a machine joins within three minutes of its enrolment.
const LONGEST_PAUSE: Duration = Duration::from_secs(165);

pub struct Pace {
    /// `None` if nothing is kept between runs.
    file: Option<PathBuf>,
    /// `--interval`
    interval: Duration,
    waiting: Option<Waiting>,
    pub earlier_rounds: EarlierRounds,
}

/// The times are seconds on the clock that counts from boot, so that setting the date does not move them.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Waiting {
    since: f64,
    next_round: f64,
    failed_rounds: u32,
    last_failure: String,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Stored<Rounds> {
    waiting: Waiting,
    earlier_rounds: Rounds,
}

impl Pace {
    /// A file that is missing or damaged means that the machine has not waited yet.
    pub fn resume(runtime_dir: Option<&Path>, interval: Duration) -> Self {
        let file = runtime_dir.map(|folder| folder.join(FILE));
        let stored = file.as_deref().and_then(|file| from_json::<Stored<EarlierRounds>>(&files::read(file).ok()?).ok());
        // A time in the future is from an earlier boot, in a folder that is not in memory after all.
        let latest = seconds_since_boot() + LONGEST_PAUSE.max(interval).as_secs_f64();
        match stored.filter(|stored| stored.waiting.next_round <= latest) {
            Some(Stored { waiting, earlier_rounds }) => Self { file, interval, waiting: Some(waiting), earlier_rounds },
            None => Self { file, interval, waiting: None, earlier_rounds: EarlierRounds::default() },
        }
    }

    /// Zero once the next round may use the network.
    pub fn time_until_next_round(&self) -> Duration {
        self.waiting.as_ref().map_or(Duration::ZERO, |waiting| duration(waiting.next_round - seconds_since_boot()))
    }

    /// Why the last round that used the network failed, in this run or an earlier one.
    pub fn last_failure(&self) -> Option<&str> {
        self.waiting.as_ref().map(|waiting| waiting.last_failure.as_str())
    }

    pub fn note_failure(&mut self, message: String) {
        let now = seconds_since_boot();
        let (since, failed_rounds) = self.waiting.as_ref().map_or((now, 0), |it| (it.since, it.failed_rounds));
        let asked_for = std::mem::take(&mut self.earlier_rounds.retry_after);
        let pause = pause(self.interval, duration(now - since), failed_rounds).max(asked_for.min(self.interval));
        let waiting = Waiting {
            since,
            next_round: now + pause.as_secs_f64(),
            failed_rounds: failed_rounds.saturating_add(1),
            last_failure: message,
        };
        self.store(&Stored { waiting: waiting.clone(), earlier_rounds: &self.earlier_rounds });
        self.waiting = Some(waiting);
    }

    /// The machine waits no longer, so its next wait starts with short pauses again.
    pub fn finish(&self) {
        if let (Some(file), Some(_)) = (&self.file, &self.waiting)
            && let Err(error) = files::remove(file)
        {
            debug!("{error:#}");
        }
    }

    fn store(&self, stored: &Stored<&EarlierRounds>) {
        let Some(file) = &self.file else { return };
        let written = serde_json::to_vec(stored).map_err(Into::into).and_then(|json| files::replace(file, &json));
        if let Err(error) = written {
            debug!("the next run will start with short pauses again: {error:#}");
        }
    }
}

/// Each pause is shortened at random, so that a fleet which boots together spreads out.
fn pause(interval: Duration, waited: Duration, failed_rounds: u32) -> Duration {
    let longest = if waited < TIME_TO_RETURN {
        doubled(FIRST_PAUSE, failed_rounds, interval)
    } else if waited < FIRST_HOUR {
        (waited / 10).min(LONGEST_PAUSE_IN_FIRST_HOUR).max(interval)
    } else {
        LONGEST_PAUSE.max(interval)
    };
    let spread = (longest / 2).min(Duration::from_secs(2));
    longest - up_to(spread)
}

fn seconds_since_boot() -> f64 {
    time_since_boot().as_secs_f64()
}

/// Zero for a time that is negative, or is no time at all.
fn duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(3);

    #[test]
    fn the_pauses_grow_with_the_wait_and_never_fall_below_the_interval() {
        for (interval, waited, failed_rounds, expected) in [
            (3, 0, 0, 0.1..=0.2),
            (3, 59, 20, 1.5..=3.0),
            (3, 100, 30, 8.0..=10.0),
            (3, 3599, 200, 16.0..=18.0),
            (3, 3600, 200, 163.0..=165.0),
            (600, 900, 20, 598.0..=600.0),
        ] {
            let pause = pause(Duration::from_secs(interval), Duration::from_secs(waited), failed_rounds);
            assert!(expected.contains(&pause.as_secs_f64()), "{pause:?} after {waited} s");
        }
    }

    /// With this number, a round may cost 6.5 KB before a day costs 5 MB.
    #[test]
    fn the_first_day_has_at_most_760_rounds() {
        let (mut waited, mut rounds) = (Duration::ZERO, 0);
        while waited < 24 * FIRST_HOUR {
            waited += pause(INTERVAL, waited, rounds);
            rounds += 1;
        }
        assert!(rounds <= 760, "{rounds}");
    }

    #[test]
    fn the_next_run_goes_on_where_the_last_one_stopped_until_the_wait_is_over() {
        let folder = tempfile::tempdir().unwrap();
        let resume = || Pace::resume(Some(folder.path()), INTERVAL);
        resume().note_failure("first".to_owned());
        resume().note_failure("second".to_owned());
        assert_eq!((resume().last_failure(), resume().waiting.unwrap().failed_rounds), (Some("second"), 2));
        resume().finish();
        assert_eq!(resume().last_failure(), None);
    }
}
