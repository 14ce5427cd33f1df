//! Whether the server can issue tokens safely, and how a failed check changes that.

use std::time::{Duration, Instant};

use log::{error, info, warn};

use crate::base::sync::{Alarm, Current};
use crate::base::text::is_repetition;
use crate::protocol::{Reason, Refusal};

/// Checks that get no answer for this long make the server unready.
const LASTING_OUTAGE: Duration = Duration::from_secs(10);
/// After an outage, a live kubelet has renewed its Lease within this time.
const TIME_TO_CATCH_UP: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Readiness {
    last_outage: Current<Option<Instant>>,
    cluster: Current<State>,
    /// Set while no source at all can admit a machine.
    no_source: Current<Option<String>>,
    pub(super) next_check: Alarm,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum State {
    #[default]
    Starting,
    Ready,
    /// Still ready, although the checks have had no answer since then.
    Unanswered(Instant),
    Blocked(String),
}

/// How a check of the cluster ended.
pub enum Finding {
    AllIsWell,
    /// The API server has said that something is wrong.
    Wrong(String),
    NoAnswer(String),
}

impl Readiness {
    pub fn check(&self) -> Result<(), Refusal> {
        match (&*self.cluster.get(), &*self.no_source.get()) {
            (State::Starting, _) => Err(Reason::Unavailable.because("the server is starting")),
            (State::Blocked(cause), _) | (_, Some(cause)) => Err(Reason::Unavailable.because(cause)),
            (State::Ready | State::Unanswered(_), None) => Ok(()),
        }
    }

    /// For when a call to the API server has failed, or our credentials have changed.
    pub fn check_again_soon(&self) {
        self.next_check.ring();
    }

    pub fn set_no_source(&self, cause: Option<String>) {
        self.no_source.set(cause);
    }

    /// No kubelet can renew its Lease while the API server is away, so just after that, a lapsed one means nothing.
    pub fn has_just_had_an_outage(&self) -> bool {
        self.last_outage.get().is_some_and(|time| time.elapsed() < TIME_TO_CATCH_UP)
    }

    pub(super) fn record(&self, finding: &Finding) {
        let before = self.cluster.get();
        let now = before.after(finding, Instant::now());
        match (&*before, &now, finding) {
            (State::Blocked(earlier), State::Blocked(cause), _) if is_repetition(earlier, cause) => {}
            (_, State::Blocked(cause), _) => error!("not ready, and issuing no tokens: {cause}"),
            (State::Ready, _, Finding::NoAnswer(cause)) => warn!("a check of the cluster got no answer: {cause}"),
            _ => {}
        }
        if let Finding::NoAnswer(_) = finding {
            self.last_outage.set(Some(Instant::now()));
        }
        let has_recovered = now == State::Ready && matches!(*before, State::Starting | State::Blocked(_));
        self.cluster.set(now);
        if has_recovered && self.check().is_ok() {
            info!("ready");
        }
    }
}

impl State {
    fn after(&self, finding: &Finding, now: Instant) -> Self {
        match (self, finding) {
            (_, Finding::AllIsWell) => Self::Ready,
            (Self::Ready, Finding::NoAnswer(_)) => Self::Unanswered(now),
            (Self::Unanswered(since), Finding::NoAnswer(_)) if now < *since + LASTING_OUTAGE => self.clone(),
            (_, Finding::Wrong(cause) | Finding::NoAnswer(cause)) => Self::Blocked(cause.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Finding::{AllIsWell, NoAnswer, Wrong};
    use super::State::{Blocked, Ready, Starting, Unanswered};
    use super::*;

    #[test]
    fn only_a_definite_answer_or_a_lasting_outage_ends_readiness() {
        let (start, cause) = (Instant::now(), || "cause".to_owned());
        for (before, finding, seconds, expected) in [
            (Starting, AllIsWell, 0, Ready),
            (Starting, NoAnswer(cause()), 0, Blocked(cause())),
            (Ready, Wrong(cause()), 0, Blocked(cause())),
            (Ready, NoAnswer(cause()), 0, Unanswered(start)),
            (Unanswered(start), NoAnswer(cause()), 9, Unanswered(start)),
            (Unanswered(start), NoAnswer(cause()), 10, Blocked(cause())),
            (Unanswered(start), Wrong(cause()), 1, Blocked(cause())),
            (Unanswered(start), AllIsWell, 20, Ready),
            (Blocked("old".to_owned()), NoAnswer(cause()), 0, Blocked(cause())),
            (Blocked(cause()), AllIsWell, 0, Ready),
        ] {
            assert_eq!(before.after(&finding, start + Duration::from_secs(seconds)), expected, "{before:?} {seconds}");
        }
    }
}
