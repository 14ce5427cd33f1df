//! Checking what the cluster allows the server, at start and from then on.
//!
//! Without what tokens need, the server is not ready. What else the grant lacks is only reported, because the API
//! server refuses those calls by itself, and each part tries again.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use log::{error, info};

use super::metrics::Metrics;
use super::readiness::{Finding, Readiness};
use crate::base::sync::{Current, repeat};
use crate::base::time::Deadline;
use crate::kube::grant::{FEATURES, Installed, NotGranted, SERVICE_ACCOUNT_USER, TO_BIND_NAMES, TO_ISSUE_TOKENS};
use crate::kube::token_auth::{TokenAuthOff, Trials};
use crate::kube::{Api, Rejected, token};

const WHILE_ALL_IS_WELL: Duration = Duration::from_secs(60);
/// So that a run of `grant` shows soon.
const WHILE_A_FEATURE_IS_OFF: Duration = Duration::from_secs(10);
/// A trial makes a real token, so it is not part of every check.
const BETWEEN_TOKEN_TRIALS: Duration = Duration::from_secs(300);
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
/// The first check delays the listener, so that the first node is not turned away.
const FIRST_CHECK_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Checker {
    pub api: Current<Api>,
    pub readiness: Arc<Readiness>,
    pub metrics: Arc<Metrics>,
    pub binds_names: bool,
    /// The names of the [`FEATURES`] that this server's configuration does without.
    pub unwanted: Vec<&'static str>,
    /// Fails unless the server has the current machines file.
    pub confirm_machines_file: Box<dyn Fn(Deadline) -> Result<()> + Send>,
    /// `None` while it is not known that the API server takes our tokens.
    pub next_token_trial: Option<Deadline>,
    pub trials: Trials,
}

impl Checker {
    pub fn start(mut self) -> Result<()> {
        let mut user = self.check_essentials(FIRST_CHECK_TIMEOUT);
        let mut next_check_of_features = Deadline::after(Duration::ZERO);
        repeat("readiness", move || {
            if let Some(user) = user.as_ref().filter(|_| next_check_of_features.passed()) {
                let are_all_on = self.check_features(user).unwrap_or(false);
                next_check_of_features =
                    Deadline::after(if are_all_on { WHILE_ALL_IS_WELL } else { WHILE_A_FEATURE_IS_OFF });
            }
            thread::sleep(Duration::from_secs(1));
            self.readiness.next_check.ring_within(next_check_of_features.left());
            self.readiness.next_check.wait();
            user = self.check_essentials(CHECK_TIMEOUT);
        })
    }

    /// Returns the user that we run as, if all is well.
    fn check_essentials(&mut self, timeout: Duration) -> Option<String> {
        let (api, deadline) = (self.api.get(), Deadline::after(timeout));
        let (user, outcome) = match api.user_name(deadline).context("cannot use the Kubernetes API") {
            Ok(user) => (user.clone(), self.examine(&api, &user, deadline)),
            Err(error) => (String::new(), Err(error)),
        };
        let finding = match &outcome {
            Ok(()) => Finding::AllIsWell,
            Err(error) if error.is::<NotGranted>() => Finding::Wrong(format!("{error}; {}", self.remedy(&user))),
            Err(error) if error.is::<Rejected>() || error.is::<TokenAuthOff>() => Finding::Wrong(format!("{error:#}")),
            Err(error) => Finding::NoAnswer(format!("{error:#}")),
        };
        self.readiness.note_cluster(&finding);
        if outcome.is_err() {
            // The API server may be restarting with other flags.
            self.next_token_trial = None;
        }
        if outcome.is_err() || !self.trials.clean_up(&api) {
            self.readiness.check_again_soon();
        }
        outcome.ok().map(|()| user)
    }

    fn examine(&mut self, api: &Api, user: &str, deadline: Deadline) -> Result<()> {
        let installed = Installed::new(api, user, deadline)?;
        installed.check(&TO_ISSUE_TOKENS)?;
        if self.binds_names {
            installed.check(&TO_BIND_NAMES)?;
            ensure!(
                token::is_confined_to_tokens(api, deadline)?,
                Rejected("the policy node-authorizer-tokens is not in force yet".into())
            );
        }
        (self.confirm_machines_file)(deadline)?;
        token::rehearse(api, None, deadline)?;
        if self.next_token_trial.is_none_or(Deadline::passed) {
            self.trials.check(api, deadline)?;
            self.next_token_trial = Some(Deadline::after(BETWEEN_TOKEN_TRIALS));
        }
        Ok(())
    }

    /// Returns whether all are on. It fails if the API server does not say.
    fn check_features(&self, user: &str) -> Result<bool> {
        let (api, were_off) = (self.api.get(), self.metrics.features_off.get());
        let installed = Installed::new(&api, user, Deadline::after(CHECK_TIMEOUT))?;
        let (mut off, mut news) = (Vec::new(), Vec::new());
        for feature in FEATURES.iter().filter(|feature| !self.unwanted.contains(&feature.name)) {
            match installed.check(feature) {
                Err(error) if error.is::<NotGranted>() => {
                    off.push(feature.name);
                    news.extend((!were_off.contains(&feature.name)).then(|| format!("{} ({error})", feature.name)));
                }
                outcome => outcome?,
            }
        }
        were_off.iter().filter(|name| !off.contains(name)).for_each(|name| info!("{name} is on"));
        if !news.is_empty() {
            error!("tokens are issued, but these may stay off: {}; {}", news.join(", "), self.remedy(user));
        }
        let are_all_on = off.is_empty();
        self.metrics.features_off.set(off);
        Ok(are_all_on)
    }

    fn remedy(&self, user: &str) -> String {
        let serving = if self.unwanted.contains(&"serving-certificates") { "" } else { " --serving-certificates" };
        if user == SERVICE_ACCOUNT_USER {
            return format!("as a cluster administrator, run `node-authorizer grant{serving}`");
        }
        format!(
            "as a cluster administrator, run `node-authorizer grant{serving} --user={user}`, adding the users of any \
             other servers (the grant confines that user, so it must be the server's own)"
        )
    }
}
