//! Checking what the cluster allows the server, at start and from then on.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use log::{debug, error, info};

use super::extras::{Extra, Extras};
use super::readiness::{Finding, Readiness};
use crate::base::sync::{Current, repeat};
use crate::base::time::Deadline;
use crate::kube::grant::{Installed, NotGranted, Options, Right, SERVICE_ACCOUNT_USER};
use crate::kube::objects::{CLIENT_SIGNER, SERVING_SIGNER};
use crate::kube::records::SHUT_OUT;
use crate::kube::token_auth::{self, TokenAuthOff};
use crate::kube::{Api, Rejected, token};

const WHILE_ALL_IS_WELL: Duration = Duration::from_secs(60);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// So that a run of `grant` takes effect soon.
const WHILE_AN_EXTRA_IS_OFF: Duration = Duration::from_secs(10);
/// A trial makes a real token, so it is not part of every check.
const BETWEEN_TOKEN_TRIALS: Duration = Duration::from_secs(300);
const SHORTEST_BETWEEN_TOKEN_TRIALS: Duration = Duration::from_secs(5);
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
/// The first check delays the listener, so that the first node is not turned away.
const FIRST_CHECK_TIMEOUT: Duration = Duration::from_secs(3);

const CERTIFICATES: &str = "certificates.k8s.io";
const RBAC: &str = "rbac.authorization.k8s.io";
const DEFAULT: Options = Options { serving_certificates: false };
const WITH_SERVING: Options = Options { serving_certificates: true };

const TO_ISSUE_TOKENS: [Right; 2] =
    [Right::to("get", "", "nodes"), Right::to("create", "", "secrets").within("kube-system")];
const TO_BIND_NAMES: [Right; 5] = [
    Right::to("delete", "", "secrets").within("kube-system"),
    Right::to("list", CERTIFICATES, "certificatesigningrequests"),
    Right::to("watch", CERTIFICATES, "certificatesigningrequests"),
    Right::to("patch", CERTIFICATES, "certificatesigningrequests/approval"),
    Right::to("approve", CERTIFICATES, "signers").named(CLIENT_SIGNER),
];
const TO_WATCH_NODES: [Right; 2] = [Right::to("list", "", "nodes"), Right::to("watch", "", "nodes")];

/// What this server's configuration asks of the cluster.
pub struct Needs {
    pub binds_names: bool,
    /// For a self-issued certificate, which follows the masters' addresses.
    pub follows_masters: bool,
    pub extras: Vec<Extra>,
}

pub struct Checker {
    needs: Needs,
    api: Current<Api>,
    readiness: Arc<Readiness>,
    extras: Arc<Extras>,
    next_check_of_extras: Deadline,
    next_token_trial: Deadline,
    token_auth_is_off: bool,
}

impl Checker {
    pub fn start(needs: Needs, api: Current<Api>, readiness: Arc<Readiness>, extras: Arc<Extras>) -> Result<()> {
        let now = Deadline::after(Duration::ZERO);
        let mut checker = Self {
            needs,
            api,
            readiness,
            extras,
            next_check_of_extras: now,
            next_token_trial: now,
            token_auth_is_off: false,
        };
        let mut user = checker.check_essentials(FIRST_CHECK_TIMEOUT);
        repeat("readiness", move || {
            if let Some(user) = &user {
                checker.check_extras(user);
            }
            thread::sleep(SHORTEST_PAUSE);
            checker.readiness.next_check.wait();
            user = checker.check_essentials(CHECK_TIMEOUT);
        })
    }

    /// Returns the user that we run as, unless the API server could not be asked.
    fn check_essentials(&mut self, timeout: Duration) -> Option<String> {
        let (api, deadline) = (self.api.get(), Deadline::after(timeout));
        let (user, outcome) = match api.user_name(deadline).context("cannot use the Kubernetes API") {
            Ok(user) => (Some(user.clone()), self.examine(&Installed { api: &api, user: &user, deadline })),
            Err(error) => (None, Err(error)),
        };
        let finding = match outcome {
            Ok(()) => Finding::AllIsWell,
            Err(error) if error.is::<NotGranted>() => {
                Finding::Wrong(format!("{error}; {}", self.remedy(user.as_deref().unwrap_or_default())))
            }
            Err(error) if error.is::<Rejected>() || error.is::<TokenAuthOff>() => Finding::Wrong(format!("{error:#}")),
            Err(error) => {
                // The API server may be restarting with other flags.
                self.next_token_trial = self.next_token_trial.within(Duration::ZERO);
                Finding::NoAnswer(format!("{error:#}"))
            }
        };
        self.readiness.record(&finding);
        let is_well = matches!(finding, Finding::AllIsWell);
        self.readiness.next_check.ring_within(if is_well { WHILE_ALL_IS_WELL } else { Duration::ZERO });
        // The extras of a server that is not ready would only repeat the same complaint.
        user.filter(|_| self.readiness.cluster_has_passed())
    }

    fn examine(&mut self, installed: &Installed) -> Result<()> {
        let Installed { api, deadline, .. } = *installed;
        installed.check_rights(&TO_ISSUE_TOKENS)?;
        if self.needs.follows_masters {
            installed.check_rights(&TO_WATCH_NODES)?;
        }
        if self.needs.binds_names {
            installed.check_rights(&TO_BIND_NAMES)?;
            let policies = ["node-authorizer-approval", "node-authorizer-tokens"];
            installed.check_policies(&policies, &[DEFAULT, WITH_SERVING])?;
            if !self.readiness.cluster_has_passed() {
                token::check_confined_to_tokens(api, deadline)?;
            }
        }
        token::rehearse(api, None, deadline)?;
        self.try_a_token_if_due(api, deadline)
    }

    fn try_a_token_if_due(&mut self, api: &Api, deadline: Deadline) -> Result<()> {
        if self.next_token_trial.passed() {
            self.token_auth_is_off = match token_auth::check(api, deadline) {
                Err(error) if !error.is::<TokenAuthOff>() => return Err(error),
                outcome => outcome.is_err(),
            };
            let pause = if self.token_auth_is_off { SHORTEST_BETWEEN_TOKEN_TRIALS } else { BETWEEN_TOKEN_TRIALS };
            self.next_token_trial = Deadline::after(pause);
        }
        if self.token_auth_is_off { Err(anyhow!(TokenAuthOff)) } else { Ok(()) }
    }

    fn check_extras(&mut self, user: &str) {
        if !self.next_check_of_extras.passed() {
            return self.readiness.next_check.ring_within(self.next_check_of_extras.left());
        }
        let api = self.api.get();
        let installed = Installed { api: &api, user, deadline: Deadline::after(CHECK_TIMEOUT) };
        let (mut turned_off, mut pause) = (Vec::new(), WHILE_ALL_IS_WELL);
        for &extra in &self.needs.extras {
            let was_off = self.extras.is_off(extra);
            match check_extra(extra, &installed) {
                Ok(()) => {
                    self.extras.set(extra, true);
                    if was_off {
                        info!("{} is on", extra.label());
                    }
                }
                Err(error) if error.is::<NotGranted>() => {
                    self.extras.set(extra, false);
                    turned_off.extend((!was_off).then(|| format!("{} ({error})", extra.label())));
                    pause = pause.min(WHILE_AN_EXTRA_IS_OFF);
                }
                Err(error) => {
                    debug!("cannot check the rights for {}: {error:#}", extra.label());
                    pause = Duration::ZERO;
                }
            }
        }
        if !turned_off.is_empty() {
            error!("tokens are issued, but these stay off: {}; {}", turned_off.join(", "), self.remedy(user));
        }
        self.next_check_of_extras = Deadline::after(pause);
        self.readiness.next_check.ring_within(pause);
    }

    fn remedy(&self, user: &str) -> String {
        let serving = self.needs.extras.contains(&Extra::ServingCertificates);
        let grant = format!("node-authorizer grant{}", if serving { " --serving-certificates" } else { "" });
        if user == SERVICE_ACCOUNT_USER {
            return format!("as a cluster administrator, run `{grant}`");
        }
        format!(
            "as a cluster administrator, run `{grant} --user={user}`, adding the users of any other servers (the \
             grant confines that user, so it must be the server's own)"
        )
    }
}

/// A right counts only together with the policy that confines it.
fn check_extra(extra: Extra, installed: &Installed) -> Result<()> {
    let on_the_list = |verb| Right::to(verb, RBAC, "clusterrolebindings").named(SHUT_OUT);
    let (rights, policies): (&[Right], &[&str]) = match extra {
        Extra::NodeWatch => (&TO_WATCH_NODES, &[]),
        Extra::ShutOut => (
            &[on_the_list("patch"), on_the_list("watch"), Right::to("bind", RBAC, "clusterroles").named(SHUT_OUT)],
            &["node-authorizer-shut-out", "node-authorizer-shut-out-list"],
        ),
        Extra::NodeUpdates => (&[Right::to("patch", "", "nodes")], &["node-authorizer-nodes", "node-authorizer-marks"]),
        Extra::ServingCertificates => {
            (&[Right::to("approve", CERTIFICATES, "signers").named(SERVING_SIGNER)], &["node-authorizer-approval"])
        }
        Extra::Events => (&[Right::to("create", "", "events").within("kube-system")], &["node-authorizer-events"]),
        Extra::ClusterInfo => (&[Right::to("get", "", "configmaps").within("kube-public").named("cluster-info")], &[]),
    };
    installed.check_rights(rights)?;
    installed.check_policies(policies, &[WITH_SERVING])
}
