//! The machines file in the cluster's ConfigMap. A write to a ConfigMap is whole, so each version counts at once.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use log::{error, info};
use ring::digest::{SHA256, digest};

use crate::base::sync::{Current, lock};
use crate::base::time::Deadline;
use crate::identity::check_identity;
use crate::inventory::Machines;
use crate::kube::machines_file::{self, ConfigMap, NAME, Version};
use crate::kube::{Api, Rejected};
use crate::server::inventory::Inventory;
use crate::server::ops::{Metrics, Reloaded};

const CANNOT_READ: &str = "cannot read the cluster's machines file";
/// After a restore of etcd, a `resourceVersion` can be used again for other content. So an unchanged version proves an
/// unchanged file only if our last look was so recent that no restore could have happened since.
const LONGEST_GAP: Duration = Duration::from_secs(2);

pub struct FileInCluster {
    api: Current<Api>,
    inventory: Current<Inventory>,
    metrics: Arc<Metrics>,
    was_ever_allowed: AtomicBool,
    /// This lock is held while a version is read and parsed, so that each version is parsed once, and a slow thread
    /// cannot replace a newer version with an older one.
    loaded: Mutex<Loaded>,
}

#[derive(Default)]
struct Loaded {
    version: Option<Version>,
    /// What is wrong with that version.
    error: Option<String>,
    /// When we last found this version.
    seen_at: Option<Instant>,
}

pub enum Reading {
    Unchanged,
    Changed,
    /// The API server has refused every read since this server started, the last one with these words.
    NeverAllowed(String),
}

impl FileInCluster {
    pub fn new(api: Current<Api>, inventory: Current<Inventory>, metrics: Arc<Metrics>) -> Self {
        Self { api, inventory, metrics, was_ever_allowed: AtomicBool::new(false), loaded: Mutex::default() }
    }

    pub fn was_ever_allowed(&self) -> bool {
        self.was_ever_allowed.load(SeqCst)
    }

    /// Loads the ConfigMap if it may have changed, and calls `before_loading` just before that.
    pub fn read_if_changed(&self, deadline: Deadline, before_loading: &dyn Fn()) -> Result<Reading> {
        let api = self.api.get();
        let version = match machines_file::read_version(&api, deadline).context(CANNOT_READ) {
            Err(error) if error.is::<Rejected>() && !self.was_ever_allowed() => {
                return Ok(Reading::NeverAllowed(format!("{error:#}")));
            }
            outcome => outcome?,
        };
        self.was_ever_allowed.store(true, SeqCst);
        let version = version.ok_or_else(missing)?;

        let mut loaded = lock(&self.loaded);
        let mut reading = Reading::Unchanged;
        let has_kept_looking = loaded.seen_at.is_some_and(|time| time.elapsed() < LONGEST_GAP);
        if !has_kept_looking || loaded.version.as_ref() != Some(&version) {
            let config_map = ConfigMap::read(&api, deadline).context(CANNOT_READ)?.ok_or_else(missing)?;
            before_loading();
            reading = self.load(&config_map, &mut loaded);
        }
        loaded.seen_at = Some(Instant::now());
        match &loaded.error {
            Some(error) if !self.inventory.get().has_a_file() => Err(Rejected(error.clone()).into()),
            _ => Ok(reading),
        }
    }

    fn load(&self, config_map: &ConfigMap, loaded: &mut Loaded) -> Reading {
        let before = self.inventory.get();
        loaded.version = Some(config_map.version.clone());
        let text = config_map.text();
        let is_loaded = |text: &&str| digest(&SHA256, text.as_bytes()).as_ref() == before.newest.digest();
        if before.is_settled() && text.as_ref().is_ok_and(is_loaded) {
            return Reading::Unchanged;
        }
        match text.and_then(|text| Machines::parse(text, check_identity)) {
            Ok(machines) => {
                info!("the cluster's machines file: {}", machines.summary());
                self.inventory.set(Inventory::whole(machines));
                let was_broken = loaded.error.take().is_some();
                if before.has_a_file() || was_broken {
                    self.metrics.record_reload(Reloaded::Machines, true);
                }
                Reading::Changed
            }
            Err(error) => {
                let error = format!("the machines file in the ConfigMap kube-system/{NAME}: {error:#}");
                if loaded.error.as_ref() == Some(&error) {
                    return Reading::Unchanged;
                }
                if before.has_a_file() {
                    error!("keeping the last good machines configuration: {error}");
                    self.inventory.set(before.superseded());
                }
                self.metrics.record_reload(Reloaded::Machines, false);
                loaded.error = Some(error);
                Reading::Unchanged
            }
        }
    }
}

/// The error for a missing ConfigMap. Treating it as an empty file would lift every ban in the file.
fn missing() -> Rejected {
    Rejected(format!(
        "the ConfigMap kube-system/{NAME}, which holds the machines file, is missing; run `node-authorizer install`"
    ))
}
