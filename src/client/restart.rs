//! The note that a check-in leaves when it asks for a restart of kubelet. Later check-ins read it to limit the
//! restarts, and the run before kubelet's start reads it so as not to ask for a second token.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::base::files;
use crate::base::text::from_json;
use crate::base::time::time_since_boot;

const FILE: &str = "restart.json";
/// A token lives for five minutes by default, and kubelet needs some of that.
const TOKEN_IS_FRESH_FOR: Duration = Duration::from_secs(60);

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Restart {
    seconds_since_boot: u64,
    /// Whether the check-in has written a token that no start of kubelet has had yet.
    has_new_token: bool,
}

impl Restart {
    pub fn now() -> Self {
        Self { seconds_since_boot: time_since_boot().as_secs(), has_new_token: false }
    }

    pub fn with_a_new_token() -> Self {
        Self { has_new_token: true, ..Self::now() }
    }

    /// A note from the future is from an earlier boot.
    pub fn last(folder: &Path) -> Option<Self> {
        let note: Self = from_json(&files::read(&folder.join(FILE)).ok()?).ok()?;
        (note.seconds_since_boot <= time_since_boot().as_secs()).then_some(note)
    }

    pub fn age(&self) -> Duration {
        time_since_boot().saturating_sub(Duration::from_secs(self.seconds_since_boot))
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        files::replace(&folder.join(FILE), &serde_json::to_vec(self)?)
    }

    /// Whether a check-in has just written a token. It says so only once, in case kubelet cannot use that token.
    pub fn claim_new_token(folder: &Path) -> bool {
        let fresh = Self::last(folder).filter(|note| note.has_new_token && note.age() < TOKEN_IS_FRESH_FOR);
        fresh.is_some_and(|note| Self { has_new_token: false, ..note }.save(folder).is_ok())
    }
}
