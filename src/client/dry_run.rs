//! `client --dry-run`: every step of a join as a checklist. It mints nothing and writes nothing.

use std::fmt::Display;
use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};

use super::Config;
use super::attempt::{Attempt, Setback};
use super::join::{self, Outcome};
use super::kubelet::{self, Ready, Standing};
use super::trust::TlsFiles;
use crate::base::failure::{Failure, FailureKind, OrFail};
use crate::base::text::printable;
use crate::base::time::{Deadline, rfc3339};
use crate::identity::Verifier;
use crate::kube::Api;
use crate::kube::kubeconfig::Access;
use crate::net::{Http, Route, Trust};
use crate::pki::ClockBehind;
use crate::protocol::{NodeName, Reason};

const STEP_TIMEOUT: Duration = Duration::from_secs(10);

/// Prints each step, and remembers the first that failed.
#[derive(Default)]
struct Checklist {
    first_failure: Option<Failure>,
}

impl Checklist {
    fn print(mark: &str, step: &str, text: &dyn Display) {
        let _ = writeln!(std::io::stdout(), "{mark:<4}  {step:<13}  {}", printable(&format!("{text:#}")));
    }

    fn record(&mut self, step: &str, outcome: Result<String, Failure>) {
        match outcome {
            Ok(text) => Self::print("ok", step, &text),
            Err(Failure { kind, error }) => {
                Self::print("FAIL", step, &error);
                self.first_failure.get_or_insert(kind.because(error.context(format!("dry run, {step}"))));
            }
        }
    }

    fn finish(self) -> Result<(), Failure> {
        self.first_failure.map_or(Ok(()), Err)
    }
}

/// For a configuration that could not even be put together.
pub fn report_configuration(failure: Failure) -> Result<(), Failure> {
    let mut list = Checklist::default();
    list.record("configuration", Err(failure));
    list.finish()
}

pub fn run(config: &Config) -> Result<(), Failure> {
    let verifier = (config.source.verifier)(&config.identity).or_misconfigured();
    let (mut verifier, files) = match verifier.and_then(|verifier| Ok((verifier, TlsFiles::read(config)?))) {
        Ok(loaded) => loaded,
        Err(failure) => return report_configuration(failure),
    };
    let step = || Deadline::after(STEP_TIMEOUT.min(config.timeout));
    let mut list = Checklist::default();
    list.record("configuration", Ok(format!("source {}; the certificate files load", config.source.name)));

    // The servers' answers also bear on the clock and on kubelet's name, so they are asked first.
    let identity = verifier.describe(step()).map_err(Failure::from);
    let attempt = Attempt { config, files: &files, dry_run: true };
    let round = identity.is_ok().then(|| join::round(&attempt, &mut *verifier, Deadline::after(config.timeout)));
    let (identity, outcomes) = match round.transpose() {
        Ok(outcomes) => (identity, outcomes.unwrap_or_default()),
        Err(failure) => (Err(failure), Vec::new()),
    };
    let granted = outcomes.iter().find_map(|(_, outcome)| outcome.as_ref().ok()).map(|granted| granted.name.clone());

    list.record("clock", check_clock(config, &files, &outcomes).or_give_up());
    let kubelet = check_kubelet(config, &files, &mut *verifier, granted.as_ref(), step());
    let has_joined = matches!(kubelet, Ok((true, _)));
    list.record("kubelet", kubelet.map(|(_, text)| text));
    list.record("identity", identity.map(|enrolment| enrolment.identity.to_string()));
    report_servers(&mut list, outcomes, has_joined);
    list.record("api server", check_api_server(config, &files, step()).or_give_up());
    list.finish()
}

fn check_clock(config: &Config, files: &TlsFiles, outcomes: &[Outcome]) -> Result<String> {
    files.check_clock(config)?;
    let mut errors = outcomes.iter().filter_map(|(_, outcome)| outcome.as_ref().err()).map(Setback::error);
    match errors.find(|error| error.is::<ClockBehind>()) {
        Some(error) => Err(anyhow!("{error:#}")),
        None => Ok(rfc3339(SystemTime::now())),
    }
}

/// Also says whether kubelet has a certificate.
fn check_kubelet(
    config: &Config,
    files: &TlsFiles,
    verifier: &mut dyn Verifier,
    granted: Option<&NodeName>,
    deadline: Deadline,
) -> Result<(bool, String), Failure> {
    let ready = match kubelet::examine(config, verifier)? {
        Standing::NeedsToken(why) => return Ok((false, format!("needs a token: {why:#}"))),
        Standing::Ready(ready) => ready,
    };
    let problem = match granted.filter(|granted| **granted != ready.name) {
        Some(granted) => format!("is for {}, but this machine is {granted}", ready.name),
        None if is_rejected(config, files, &ready, deadline) => {
            "is rejected by the API server, so it is from another CA".to_owned()
        }
        None => return Ok((true, ready.to_string())),
    };
    let remedy = kubelet::how_to_start_over(&ready.kubeconfig);
    Err(FailureKind::WrongConfiguration
        .because(anyhow!("kubelet's certificate {problem}, and kubelet would ignore a token; {remedy}")))
}

/// Without an answer from the API server, the issuer's name is the best evidence.
fn is_rejected(config: &Config, files: &TlsFiles, ready: &Ready, deadline: Deadline) -> bool {
    let asked = Access::read(&ready.kubeconfig).and_then(|access| {
        let (server, roots) = (config.api_url.clone(), Some(files.api_roots.clone()));
        Api::new(Access { server, roots, server_name: None, ..access })?.call("GET", "/api").once(deadline)
    });
    asked.map_or_else(|_| ready.check_issuer(config).is_err(), |reply| reply.status == 401)
}

fn report_servers(list: &mut Checklist, outcomes: Vec<Outcome>, has_joined: bool) {
    if outcomes.is_empty() {
        return Checklist::print("skip", "decision", &"there is no proof to send");
    }
    let any_answered = outcomes.iter().any(|(_, outcome)| !matches!(outcome, Err(Setback::NoAnswer(_))));
    let mut name_is_in_use = false;
    for (target, outcome) in &outcomes {
        match outcome {
            Ok(granted) => {
                Checklist::print("ok", "server", &format!("{target} answers (request {})", granted.request_id))
            }
            // A join gets by without it, as long as another answers.
            Err(Setback::NoAnswer(error)) => {
                Checklist::print(if any_answered { "warn" } else { "FAIL" }, "server", error)
            }
            Err(Setback::NotNow { reason: Some(Reason::NameInUse), .. }) => {
                name_is_in_use = true;
                Checklist::print("ok", "server", &format!("{target} answers"));
            }
            Err(setback) if outcomes.iter().any(|(_, other)| other.is_ok()) => {
                Checklist::print("warn", "server", setback.error())
            }
            Err(_) => Checklist::print("ok", "server", &format!("{target} answers")),
        }
    }
    let decision = match join::verdict(outcomes) {
        Ok(granted) => Ok(format!("would grant a token for the name {}", granted.name)),
        Err(_) if has_joined && name_is_in_use => Ok("name-in-use, as expected of a node that has joined".to_owned()),
        Err(failure) => Err(failure),
    };
    list.record("decision", decision);
}

fn check_api_server(config: &Config, files: &TlsFiles, deadline: Deadline) -> Result<String> {
    let (url, ca) = (&config.api_url, config.api_ca.display());
    let http = Http::new(url.clone(), Trust { roots: Some(&files.api_roots), credential: None }, Route::Environment)?;
    let reply = http
        .call("GET", "/version")
        .once(deadline)
        .with_context(|| format!("check --kubeapi-url and --kubeapi-ca ({ca})"))?;
    // A cluster may turn anonymous requests away, which is an answer too.
    ensure!(
        matches!(reply.status, 200 | 401 | 403),
        "{url} answers /version with status {}; check --kubeapi-url",
        reply.status
    );
    Ok(format!("{url} answers under the CA in {ca}"))
}
