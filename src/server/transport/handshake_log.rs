//! Failed handshakes: the first few in full, and a flood as one line.

use std::net::IpAddr;
use std::time::Duration;

use log::warn;

use crate::base::time::Deadline;

const WINDOW: Duration = Duration::from_secs(10);
const SHOWN_PER_WINDOW: u64 = 10;

#[derive(Default)]
pub struct HandshakeLog {
    window: Option<Deadline>,
    failures: u64,
    last: String,
}

impl HandshakeLog {
    pub fn record(&mut self, peer: IpAddr, cause: &anyhow::Error) {
        self.summarise();
        self.window.get_or_insert_with(|| Deadline::after(WINDOW));
        self.failures += 1;
        self.last = format!("TLS handshake with {peer} failed: {cause:#}");
        if self.failures <= SHOWN_PER_WINDOW {
            warn!("{}", self.last);
        }
    }

    pub fn is_open(&self) -> bool {
        self.window.is_some()
    }

    /// Closes the window if it is over.
    pub fn summarise(&mut self) {
        if self.window.take_if(|end| end.passed()).is_none() {
            return;
        }
        let hidden = std::mem::take(&mut self.failures).saturating_sub(SHOWN_PER_WINDOW);
        if hidden > 0 {
            warn!("{hidden} more handshakes failed within {} s; the last: {}", WINDOW.as_secs(), self.last);
        }
    }
}
