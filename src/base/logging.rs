//! The log: one line for each record, on standard error.
//!
//! A write to standard error blocks for as long as nobody reads it, which happens when the journal or the
//! container runtime is stuck. So only one thread writes, and the others hand it their lines through a bounded queue.
//! They never wait: a line that does not fit is dropped and counted.

use std::io::{self, Write};
use std::sync::{Condvar, Mutex};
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
const LONGEST_FLUSH: Duration = Duration::from_secs(1);

static QUEUE: Mutex<Queue> = Mutex::new(Queue::new());
static QUEUE_CHANGED: Condvar = Condvar::new();

struct Logger;

struct Line {
    time: SystemTime,
    level: Level,
    message: String,
}

struct Queue {
    lines: Vec<Line>,
    bytes: usize,
    dropped: u64,
    /// The dropped lines that the log itself has not mentioned yet.
    unreported: u64,
    /// Whether the writer has taken lines that it has not written yet.
    is_writing: bool,
    has_writer: bool,
}

/// Starts the log, and sends the messages of panics to it. A second call changes nothing.
pub fn start(verbose: bool) {
    if log::set_logger(&Logger).is_err() {
        return;
    }
    log::set_max_level(if verbose { LevelFilter::Debug } else { LevelFilter::Info });
    std::panic::set_hook(Box::new(|panic| log::error!("this is a bug: {panic}")));

    // The thread inherits a mask that blocks every signal, so that it never takes one which the server waits for.
    let former_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
    let has_writer = spawn("log", Box::new(write_forever)).is_ok();
    let _ = former_mask.and_then(|mask| mask.thread_set_mask());
    lock(&QUEUE).has_writer = has_writer;
}

/// Gives a slow reader a moment to take what is queued. Call it before the process exits.
pub fn flush() {
    let deadline = Deadline::after(LONGEST_FLUSH);
    let mut queue = lock(&QUEUE);
    while (queue.is_writing || !queue.lines.is_empty()) && !deadline.passed() {
        queue = wait(&QUEUE_CHANGED, queue, deadline.left());
    }
}

/// How many lines were lost because standard error did not take them.
pub fn dropped_lines() -> u64 {
    lock(&QUEUE).dropped
}

fn write_forever() {
    let mut queue = lock(&QUEUE);
    loop {
        while queue.lines.is_empty() {
            queue = wait(&QUEUE_CHANGED, queue, Duration::MAX);
        }
        let lines = queue.take();
        queue.is_writing = true;
        drop(queue);
        let mut failed = 0;
        for line in lines {
            if !line.write() {
                failed += 1;
            }
        }
        queue = lock(&QUEUE);
        queue.count_dropped(failed);
        queue.is_writing = false;
        QUEUE_CHANGED.notify_all();
    }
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
        let mut queue = lock(&QUEUE);
        if !queue.has_writer {
            // The writer thread could not be started. We write directly, so that such errors are still reported.
            drop(queue);
            line.write();
            return;
        }
        queue.push(line);
        QUEUE_CHANGED.notify_all();
    }

    fn flush(&self) {
        flush();
    }
}

impl Queue {
    const fn new() -> Self {
        Self { lines: Vec::new(), bytes: 0, dropped: 0, unreported: 0, is_writing: false, has_writer: false }
    }

    fn push(&mut self, line: Line) {
        if !self.lines.is_empty() && self.bytes + line.message.len() > MAX_QUEUED_BYTES {
            return self.count_dropped(1);
        }
        self.bytes += line.message.len();
        self.lines.push(line);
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
