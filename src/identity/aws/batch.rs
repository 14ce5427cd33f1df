//! Look-ups that overlap share one call. One that overlaps with none goes at once.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::ids::InstanceId;
use crate::base::sync::{contain, spawn};
use crate::base::time::Deadline;

/// Fewer than the server has workers, so that a batch can fill while the rest are busy elsewhere.
const FULL: usize = 16;
/// A batch that is not full goes when nobody has joined it for this long.
const QUIET: Duration = Duration::from_millis(150);
/// The same after a full batch, whose members keep their workers busy for a while.
const QUIET_IN_STORM: Duration = Duration::from_millis(500);
const LONGEST_GATHERING: Duration = Duration::from_secs(1);
/// For this long after look-ups overlapped, more are expected.
const RUSH: Duration = Duration::from_secs(1);

type Call<T> = Box<dyn Fn(&[InstanceId], Deadline) -> Result<T> + Send>;

/// One thread makes the calls, so one reply is in memory at a time. Nothing is remembered: every
/// answer comes from a call that began after the question.
pub struct Batcher<T>(Sender<Question<T>>);

struct Question<T> {
    id: InstanceId,
    deadline: Deadline,
    answer: Sender<Result<Arc<T>, String>>,
}

impl<T: Send + Sync + 'static> Batcher<T> {
    pub fn start(call: Call<T>) -> Result<Self> {
        let (sender, questions) = mpsc::channel();
        spawn("ec2", Box::new(move || serve(&questions, &call)))?;
        Ok(Self(sender))
    }

    /// The result of a call that asked for `id`, perhaps among others.
    pub fn ask(&self, id: &InstanceId, deadline: Deadline) -> Result<Arc<T>> {
        let (answer, answered) = mpsc::channel();
        // The call gives up a little sooner than we do, so that its own error is the one reported.
        let question = Question { id: id.clone(), deadline: deadline.within(deadline.left().mul_f32(0.9)), answer };
        self.0.send(question).map_err(|_| anyhow!("internal error"))?;
        let outcome = answered.recv_timeout(deadline.left()).map_err(|_| anyhow!("timed out waiting for EC2"))?;
        outcome.map_err(|message| anyhow!(message))
    }
}

fn serve<T>(questions: &Receiver<Question<T>>, call: &Call<T>) {
    let (mut quiet, mut rush_ends, mut overlapping) = (Duration::ZERO, Deadline::after(Duration::ZERO), None);
    while let Some(first) = overlapping.take().or_else(|| questions.recv().ok()) {
        let batch = gather(first, questions, if rush_ends.passed() { Duration::ZERO } else { quiet });
        let Some(deadline) = batch.iter().map(|question| question.deadline).max() else { continue };
        let ids: Vec<_> = batch.iter().map(|question| question.id.clone()).collect();
        let outcome = contain(|| call(&ids, deadline)).unwrap_or_else(|| Err(anyhow!("internal error")));
        let outcome = outcome.map(Arc::new).map_err(|error| format!("{error:#}"));

        // Before the answers go out, so that a join which follows this one is not taken to overlap it.
        overlapping = questions.try_recv().ok();
        (quiet, rush_ends) = (quiet_after(batch.len(), overlapping.is_some()), Deadline::after(RUSH));
        for question in batch {
            let _may_have_left = question.answer.send(outcome.clone());
        }
    }
}

fn gather<T>(first: Question<T>, questions: &Receiver<Question<T>>, quiet: Duration) -> Vec<Question<T>> {
    // Most of the time that the oldest member has left is kept for the call.
    let latest = Deadline::after(LONGEST_GATHERING.min(first.deadline.left() / 4));
    let later = std::iter::from_fn(|| questions.recv_timeout(quiet.min(latest.left())).ok());
    std::iter::once(first).chain(later).filter(|question| !question.deadline.passed()).take(FULL).collect()
}

/// How long the next batch waits for each further member.
fn quiet_after(members: usize, was_overlapped: bool) -> Duration {
    match members {
        FULL.. => QUIET_IN_STORM,
        1 if !was_overlapped => Duration::ZERO,
        _ => QUIET,
    }
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn only_an_overlap_makes_the_next_look_up_wait() {
        assert!(quiet_after(1, false).is_zero());
        assert!(!quiet_after(1, true).is_zero() && !quiet_after(2, false).is_zero());
    }

    #[test]
    fn waiting_look_ups_share_calls_and_a_failure_stays_in_its_batch() {
        let (sender, questions) = mpsc::channel();
        let ask = |number: usize, time| {
            let (id, (answer, answered)) = (InstanceId::parse(&format!("i-{number}")).unwrap(), mpsc::channel());
            sender.send(Question { id, deadline: Deadline::after(time), answer }).unwrap();
            answered
        };
        let too_late = ask(99, Duration::ZERO);
        let answers: Vec<_> = (0..FULL + 3).map(|number| ask(number, HOUR)).collect();
        drop(sender);
        let call: Call<usize> = Box::new(|ids, _| {
            ensure!(ids[0].as_str() != "i-0", "outage");
            Ok(ids.len())
        });
        serve(&questions, &call);

        let outcomes: Vec<_> = answers.iter().map(|answered| answered.recv().unwrap()).collect();
        assert_eq!(outcomes, [vec![Err("outage".to_owned()); FULL], vec![Ok(Arc::new(3)); 3]].concat());
        assert!(too_late.recv().is_err());
    }
}
