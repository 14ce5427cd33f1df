//! The things that the server can do without. Each needs rights that an older or narrower grant may lack.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::base::sync::{lock, wait};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extra {
    NodeWatch,
    ShutOut,
    /// Marks and labels.
    NodeUpdates,
    ServingCertificates,
    Events,
    ClusterInfo,
}

/// Whether the grant allows each one. `None` until it has been checked, and for one that is not wanted.
#[derive(Default)]
pub struct Extras {
    allowed: Mutex<[Option<bool>; Extra::ALL.len()]>,
    changed: Condvar,
}

impl Extra {
    pub const ALL: [Self; 6] =
        [Self::NodeWatch, Self::ShutOut, Self::NodeUpdates, Self::ServingCertificates, Self::Events, Self::ClusterInfo];

    pub fn label(self) -> &'static str {
        ["node-watch", "shut-out", "marks-and-labels", "serving-certificates", "events", "cluster-info"][self as usize]
    }
}

impl Extras {
    pub fn is_on(&self, extra: Extra) -> bool {
        lock(&self.allowed)[extra as usize] == Some(true)
    }

    /// Whether the grant is known to lack what it needs.
    pub fn is_off(&self, extra: Extra) -> bool {
        lock(&self.allowed)[extra as usize] == Some(false)
    }

    pub fn wait_until_on(&self, extra: Extra) {
        let mut allowed = lock(&self.allowed);
        while allowed[extra as usize] != Some(true) {
            allowed = wait(&self.changed, allowed, Duration::from_secs(3600));
        }
    }

    pub(super) fn set(&self, extra: Extra, is_allowed: bool) {
        lock(&self.allowed)[extra as usize] = Some(is_allowed);
        self.changed.notify_all();
    }
}
