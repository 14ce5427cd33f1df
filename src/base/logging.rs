//! The log: one line for each record, on standard error.
//!
//! A write to standard error blocks for as long as nobody reads it, which happens when the journal or the
//! container runtime is stuck. So only one thread writes, and the others hand it their lines through a bounded queue.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use log::{Level, LevelFilter, Log, Metadata, Record};
use nix::sys::signal::{SigSet, SigmaskHow};
use simple_logger::SimpleLogger;

use super::sync::{catch_panic, lock, spawn, wait};
use super::text::printable;
use super::time::{Deadline, rfc3339};

const OWN_TARGET: &str = "node_authorizer";
/// Room for about a thousand audit lines.
const MAX_QUEUED_BYTES: usize = 256 << 10;
/// A caller waits this long for its line to be written, so that a decision is normally on record before it takes effect.
const LONGEST_WAIT_FOR_A_LINE: Duration = Duration::from_millis(250);
const LONGEST_WAIT_AT_EXIT: Duration = Duration::from_secs(1);

static LOGGER: Logger = Logger { queue: Mutex::new(Queue::new()), queued: Condvar::new(), written: Condvar::new() };

struct Logger {
    queue: Mutex<Queue>,
    queued: Condvar,
    written: Condvar,
}

struct Line {
    time: SystemTime,
    level: Level,
    message: String,
}

struct Queue {
    lines: Vec<Line>,
    bytes: usize,
    /// How many lines have been queued, and how many of those have been written, since the start.
    lines_queued: u64,
    lines_written: u64,
    dropped: u64,
    /// The dropped lines that the log itself has not mentioned yet.
    unreported: u64,
    /// Set when a caller has waited in vain. Nobody waits again until the writer has caught up.
    is_stalled: bool,
    has_writer: bool,
}

/// Starts the log, and sends the messages of panics to it. A second call changes nothing.
pub fn start(verbose: bool) {
    if log::set_logger(&LOGGER).is_err() {
        return;
    }
    log::set_max_level(if verbose { LevelFilter::Debug } else { LevelFilter::Info });
    std::panic::set_hook(Box::new(|panic| log::error!("this is a bug: {panic}")));

    // The thread inherits a mask that blocks every signal, so that it never takes one which the server waits for.
    let former_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
    let has_writer = spawn("log", Box::new(|| LOGGER.write_forever())).is_ok();
    let _ = former_mask.and_then(|mask| mask.thread_set_mask());
    lock(&LOGGER.queue).has_writer = has_writer;
}

/// Gives a slow reader a last moment to take what is queued. Call it before the process exits.
pub fn flush() {
    LOGGER.flush();
}

/// How many lines were lost because standard error did not take them.
pub fn dropped_lines() -> u64 {
    lock(&LOGGER.queue).dropped
}

impl Line {
    fn new(level: Level, message: &str) -> Self {
        Self { time: SystemTime::now(), level, message: printable(message) }
    }

    /// Returns whether standard error took it.
    fn write(&self) -> bool {
        // simple_logger panics if standard error is closed or full. Writing the time first usually finds that out.
        let has_begun = io::stderr().write_all(format!("{} ", rfc3339(self.time)).as_bytes()).is_ok();
        let write_the_rest = || {
            let mut record = Record::builder();
            record.level(self.level).target(OWN_TARGET);
            SimpleLogger::new().log(&record.args(format_args!("{}", self.message)).build());
        };
        has_begun && catch_panic(write_the_rest).is_some()
    }
}

impl Log for Logger {
    /// Libraries stay silent, because ureq would log headers that hold tokens.
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.target().starts_with(OWN_TARGET)
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let line = Line::new(record.level(), &record.args().to_string());
        let mut queue = lock(&self.queue);
        if !queue.has_writer {
            // The writer thread could not be started. We write directly, so that such errors are still reported.
            drop(queue);
            line.write();
            return;
        }
        queue.push(line);
        self.queued.notify_one();
        if !queue.is_stalled {
            self.await_writer(queue, LONGEST_WAIT_FOR_A_LINE);
        }
    }

    fn flush(&self) {
        self.await_writer(lock(&self.queue), LONGEST_WAIT_AT_EXIT);
    }
}

impl Logger {
    /// Waits until all that is queued now has been written.
    fn await_writer(&self, mut queue: MutexGuard<Queue>, longest: Duration) {
        let (last_line, deadline) = (queue.lines_queued, Deadline::after(longest));
        while queue.lines_written < last_line {
            if deadline.passed() {
                queue.is_stalled = true;
                return;
            }
            queue = wait(&self.written, queue, deadline.left());
        }
    }

    fn write_forever(&self) {
        let mut queue = lock(&self.queue);
        loop {
            while queue.lines.is_empty() {
                queue.is_stalled = false;
                queue = wait(&self.queued, queue, Duration::MAX);
            }
            let (lines, last_line) = (queue.take(), queue.lines_queued);
            drop(queue);
            let failed = lines.into_iter().filter(|line| !line.write()).count() as u64;
            queue = lock(&self.queue);
            queue.count_dropped(failed);
            queue.lines_written = last_line;
            self.written.notify_all();
        }
    }
}

impl Queue {
    const fn new() -> Self {
        Self {
            lines: Vec::new(),
            bytes: 0,
            lines_queued: 0,
            lines_written: 0,
            dropped: 0,
            unreported: 0,
            is_stalled: false,
            has_writer: false,
        }
    }

    fn push(&mut self, line: Line) {
        if !self.lines.is_empty() && self.bytes + line.message.len() > MAX_QUEUED_BYTES {
            return self.count_dropped(1);
        }
        self.bytes += line.message.len();
        self.lines.push(line);
        self.lines_queued += 1;
    }

    fn count_dropped(&mut self, lines: u64) {
        self.dropped += lines;
        self.unreported += lines;
    }

    /// Empties the queue. If lines have been dropped, a last line says how many.
    fn take(&mut self) -> Vec<Line> {
        if let lines @ 1.. = std::mem::take(&mut self.unreported) {
            let message = format!("{lines} log lines were dropped, because standard error did not take them");
            self.lines.push(Line::new(Level::Warn, &message));
        }
        self.bytes = 0;
        std::mem::take(&mut self.lines)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn messages(lines: Vec<Line>) -> Vec<String> {
        lines.into_iter().map(|line| line.message.trim_end().to_owned()).collect()
    }

    #[test]
    fn a_full_queue_keeps_the_oldest_lines_and_reports_the_rest_once() {
        let mut queue = Queue::new();
        let room = MAX_QUEUED_BYTES / 1024;
        (0..room + 7).for_each(|number| queue.push(Line::new(Level::Info, &format!("{number:<1024}"))));

        let lines = queue.take();
        assert_eq!(lines[room].level, Level::Warn);
        let lines = messages(lines);
        assert_eq!(lines[..room], (0..room).map(|number| number.to_string()).collect::<Vec<_>>());
        assert!(lines[room].starts_with("7 log lines were dropped"), "{}", lines[room]);

        queue.push(Line::new(Level::Info, "next"));
        assert_eq!((messages(queue.take()), queue.dropped), (vec!["next".to_owned()], 7));
    }
}
