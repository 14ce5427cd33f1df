//! Logging for what every round finds again. A waiting client looks at the disk every few seconds, and its log goes
//! to the console and to a card that wears out.

use std::collections::BTreeSet;
use std::sync::Mutex;

use log::{Level, log};

use crate::base::sync::lock;

static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

pub fn warn_once(message: String) {
    log_once(Level::Warn, message);
}

pub fn log_once(level: Level, message: String) {
    let is_new = lock(&LOGGED).insert(message.clone());
    if is_new {
        log!(level, "{message}");
    }
}
