//! Noticing threads that are stuck.

use std::sync::Mutex;
use std::time::Duration;

use super::sync::lock;
use super::time::Deadline;

/// Work that has timed out needs a moment to say so.
const SLACK: Duration = Duration::from_secs(5);

/// The deadlines of the work that is under way.
#[derive(Default)]
pub struct Watchdog(Mutex<Vec<Deadline>>);

struct UnderWay<'a>(&'a Watchdog, Deadline);

impl Watchdog {
    pub fn during<T>(&self, deadline: Deadline, work: impl FnOnce() -> T) -> T {
        self.until(Deadline::after(deadline.left() + SLACK), work)
    }

    fn until<T>(&self, overdue_from: Deadline, work: impl FnOnce() -> T) -> T {
        lock(&self.0).push(overdue_from);
        let _removed_even_after_a_panic = UnderWay(self, overdue_from);
        work()
    }

    pub fn overdue(&self) -> usize {
        lock(&self.0).iter().filter(|deadline| deadline.passed()).count()
    }
}

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        let mut deadlines = lock(&self.0.0);
        if let Some(position) = deadlines.iter().position(|deadline| *deadline == self.1) {
            deadlines.swap_remove(position);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::sync::catch_panic;

    #[test]
    fn only_work_that_is_still_running_past_its_deadline_counts() {
        let (watchdog, passed) = (Watchdog::default(), Deadline::after(Duration::ZERO));
        assert_eq!(watchdog.until(Deadline::after(Duration::from_secs(600)), || watchdog.overdue()), 0);
        assert_eq!(watchdog.until(passed, || watchdog.until(passed, || watchdog.overdue())), 2);
        catch_panic(|| watchdog.until(passed, || panic!("a bug")));
        assert_eq!(watchdog.overdue(), 0);
    }
}
