//! Lets joins that overlap share one call to EC2, which limits how often an account may call.
//! A look-up that overlaps with no other goes at once.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::ids::InstanceId;
use crate::base::sync::{catch_panic, spawn};
use crate::base::time::Deadline;

/// A batch stops waiting for more look-ups when it has this many. The server decides more joins than this at once, so
/// a batch can fill while other joins are waiting for STS or the API server.
const ENOUGH: usize = 16;
/// A batch also takes the look-ups that are already waiting, up to this size. It bounds the memory for a reply.
const LARGEST: usize = 40;
/// A batch with fewer than [`ENOUGH`] look-ups is sent when no new one has arrived for this long.
const GAP: Duration = Duration::from_millis(150);
/// The wait is longer after a large batch, because the joins of that batch keep the server's threads busy for a while.
const GAP_AFTER_FULL_BATCH: Duration = Duration::from_millis(300);
const LONGEST_GATHERING: Duration = Duration::from_secs(1);
/// After this long without a call, the next look-up is sent without waiting for others.
const EXPECT_MORE_FOR: Duration = Duration::from_secs(1);

/// The error is text, because several look-ups may share it.
pub type Answer<T> = Result<T, String>;
/// Returns one answer for each id, in the same order.
type Call<T> = Box<dyn Fn(&[InstanceId], Deadline) -> Vec<Answer<T>> + Send>;

/// One thread makes the calls, so only one reply is in memory at a time. Nothing is remembered: every
/// answer comes from a call that began after the question.
pub struct Batcher<T>(Sender<Question<T>>);

struct Question<T> {
    id: InstanceId,
    deadline: Deadline,
    answer: Sender<Answer<T>>,
}

impl<T: Send + 'static> Batcher<T> {
    pub fn start(call: Call<T>) -> Result<Self> {
        let (sender, questions) = mpsc::channel();
        spawn("ec2", Box::new(move || serve(&questions, &call)))?;
        Ok(Self(sender))
    }

    pub fn ask(&self, id: &InstanceId, deadline: Deadline) -> Result<T> {
        let (answer, answered) = mpsc::channel();
        // The call gives up a little sooner than we do, so that its own error is the one reported.
        let question = Question { id: id.clone(), deadline: deadline.within(deadline.left().mul_f32(0.9)), answer };
        self.0.send(question).map_err(|_| anyhow!("internal error"))?;
        let outcome = answered.recv_timeout(deadline.left()).unwrap_or(Err("no answer came from EC2 in time".into()));
        outcome.map_err(|message| anyhow!("cannot look the instance up: {message}"))
    }
}

fn serve<T>(questions: &Receiver<Question<T>>, call: &Call<T>) {
    let mut gap = Duration::ZERO;
    let mut expect_more_until = Deadline::after(Duration::ZERO);
    // A question that arrived while the previous call was running.
    let mut overlapping = None;
    while let Some(first) = overlapping.take().or_else(|| questions.recv().ok()) {
        if expect_more_until.passed() {
            gap = Duration::ZERO;
        }
        let batch = gather(first, questions, gap);
        let Some(deadline) = batch.iter().map(|question| question.deadline).max() else { continue };
        let ids: Vec<_> = batch.iter().map(|question| question.id.clone()).collect();
        // After a panic there are no answers, so the questions are dropped and their askers get an error.
        let answers = catch_panic(|| call(&ids, deadline)).unwrap_or_default();

        // Look for an overlap before sending the answers. Otherwise a join that follows this one would seem to overlap.
        overlapping = questions.try_recv().ok();
        gap = gap_after(batch.len(), overlapping.is_some());
        expect_more_until = Deadline::after(EXPECT_MORE_FOR);
        for (question, answer) in batch.into_iter().zip(answers) {
            let _asker_may_have_left = question.answer.send(answer);
        }
    }
}

/// Collects a batch that starts with `first`, waiting up to `gap` for each further question.
fn gather<T>(first: Question<T>, questions: &Receiver<Question<T>>, gap: Duration) -> Vec<Question<T>> {
    // Gathering may use only a quarter of the time that the first question has left. The rest is for the call.
    let latest = Deadline::after(LONGEST_GATHERING.min(first.deadline.left() / 4));
    let mut batch = Vec::new();
    let mut next = Some(first);
    while let Some(question) = next {
        if !question.deadline.passed() {
            batch.push(question);
        }
        next = match batch.len() {
            ..ENOUGH => questions.recv_timeout(gap.min(latest.left())).ok(),
            ENOUGH..LARGEST => questions.try_recv().ok(),
            _ => None,
        };
    }
    batch
}

/// How long the next batch waits for each further member.
fn gap_after(members: usize, was_overlapped: bool) -> Duration {
    match members {
        ENOUGH.. => GAP_AFTER_FULL_BATCH,
        1 if !was_overlapped => Duration::ZERO,
        _ => GAP,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn only_an_overlap_makes_the_next_look_up_wait() {
        assert!(gap_after(1, false).is_zero());
        assert!(!gap_after(1, true).is_zero() && !gap_after(2, false).is_zero());
    }

    #[test]
    fn waiting_look_ups_share_calls_and_each_gets_its_own_answer() {
        let (sender, questions) = mpsc::channel();
        let ask = |number: usize, time| {
            let (id, (answer, answered)) = (InstanceId::parse(&format!("i-{number}")).unwrap(), mpsc::channel());
            sender.send(Question { id, deadline: Deadline::after(time), answer }).unwrap();
            answered
        };
        let too_late = ask(99, Duration::ZERO);
        let answers: Vec<_> = (0..LARGEST + 3).map(|number| ask(number, HOUR)).collect();
        drop(sender);
        let call: Call<_> = Box::new(|ids, _| ids.iter().map(|id| Ok((id.to_string(), ids.len()))).collect());
        serve(&questions, &call);

        for (answered, number) in answers.iter().zip(0..) {
            let batch_size = if number < LARGEST { LARGEST } else { 3 };
            assert_eq!(answered.recv().unwrap(), Ok((format!("i-{number}"), batch_size)));
        }
        assert!(too_late.recv().is_err());
    }
}
