//! The log: one line for each record, on standard error.

use std::io::{self, Write};
use std::time::SystemTime;

use log::{LevelFilter, Log, Metadata, Record};
use simple_logger::SimpleLogger;

use super::text::printable;
use super::time::rfc3339;

struct OneLine(SimpleLogger);

pub fn start(verbose: bool) {
    let level = if verbose { LevelFilter::Debug } else { LevelFilter::Info };
    // Libraries stay silent: ureq would log headers.
    let logger = SimpleLogger::new().with_level(LevelFilter::Off).with_module_level("node_authorizer", level);
    if log::set_boxed_logger(Box::new(OneLine(logger))).is_ok() {
        log::set_max_level(level);
    }
}

impl Log for OneLine {
    fn enabled(&self, metadata: &Metadata) -> bool {
        self.0.enabled(metadata)
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let line = printable(&record.args().to_string());
        // simple_logger panics when standard error is closed or full, which writing the time finds out.
        let mut stderr = io::stderr().lock();
        if stderr.write_all(format!("{} ", rfc3339(SystemTime::now())).as_bytes()).is_ok() {
            let mut escaped = Record::builder();
            escaped.level(record.level()).target("node_authorizer");
            self.0.log(&escaped.args(format_args!("{line}")).build());
        }
    }

    fn flush(&self) {}
}
