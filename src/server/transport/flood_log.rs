//! Warnings that a stranger can cause at will: the first few in full, and the rest of a flood as one line.

use std::time::Duration;

use log::warn;

use crate::base::time::Deadline;

const WINDOW: Duration = Duration::from_secs(10);

pub struct FloodLog {
    /// It completes the summary "12 more ...".
    what_happened: &'static str,
    shown_per_window: u64,
    window: Option<Deadline>,
    count: u64,
    last: String,
}

impl FloodLog {
    pub fn new(what_happened: &'static str, shown_per_window: u64) -> Self {
        Self { what_happened, shown_per_window, window: None, count: 0, last: String::new() }
    }

    pub fn record(&mut self, warning: String) {
        self.summarise();
        self.window.get_or_insert_with(|| Deadline::after(WINDOW));
        self.count += 1;
        self.last = warning;
        if self.count <= self.shown_per_window {
            warn!("{}", self.last);
        }
    }

    /// Whether a summary may still be due.
    pub fn is_open(&self) -> bool {
        self.window.is_some()
    }

    /// If the window is over, closes it and says how many warnings it hid.
    pub fn summarise(&mut self) {
        if self.window.take_if(|end| end.passed()).is_none() {
            return;
        }
        let hidden = std::mem::take(&mut self.count).saturating_sub(self.shown_per_window);
        if hidden > 0 {
            warn!("{hidden} more {} within {} s; the last: {}", self.what_happened, WINDOW.as_secs(), self.last);
        }
    }
}
