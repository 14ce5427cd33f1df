//! The server: checks proofs, issues tokens, and approves the CSRs made with them.

pub mod admission;
mod agenda;
mod approver;
mod audit;
pub mod binding;
mod config;
pub mod http;
mod join;
mod listener;
mod masters;
mod metrics;
mod readiness;
mod routes;
mod serving;
mod supervisor;
mod tokens;

use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use log::{error, info};

pub use config::{Config, Features, ServingSource};
pub use serving::MAX_NAMES;

use crate::base::exit::{Failure, OrExit};
use crate::base::files::{self, Changes};
use crate::base::sync::{Current, repeat};
use crate::base::time::Deadline;
use crate::identity::machines::Machines;
use crate::identity::{Authorizer, ProofKind};
use crate::kube::Api;
use listener::Listener;
use metrics::Metrics;
use readiness::Readiness;
use serving::{Serving, TlsSet};
use supervisor::Supervisor;
use tokens::Tokens;

/// A change takes two looks to settle.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// What the threads share. None of it is stored anywhere.
struct Server {
    config: Config,
    authorizer: Box<dyn Authorizer>,
    api: Current<Api>,
    machines: Current<Machines>,
    tls: Current<TlsSet>,
    tokens: Tokens,
    readiness: Readiness,
    metrics: Metrics,
}

pub fn run(config: Config) -> Result<(), Failure> {
    let supervisor = Supervisor::connect().or_give_up()?;
    let api = Api::connect(config.kubeconfig.as_deref()).or_misconfigured()?;
    let api_changes = Changes::watch(api.files.clone());
    let machines_changes = Changes::watch(config.machines.iter().cloned().collect());
    let machines = config.machines.as_deref().map(read_machines).transpose().or_misconfigured()?;
    let authorizer = (config.source.authorizer)(&config.identity)?;
    check_features(config.features, authorizer.proof_kind()).or_misconfigured()?;
    let Some((serving, tls)) = wait_for_certificates(&config, &api, &supervisor).or_misconfigured()? else {
        return Ok(());
    };
    let socket = listener::bind(&config.listen).or_misconfigured()?;
    let server = Arc::new(Server {
        config,
        authorizer,
        api: Current::new(api),
        machines: Current::new(machines.unwrap_or_default()),
        tls: Current::new(tls),
        tokens: Tokens::default(),
        readiness: Readiness::default(),
        metrics: Metrics::default(),
    });
    if cfg!(panic = "abort") {
        supervisor::start_afresh_on_panic();
    }
    let serve = || {
        serving.follow_masters(&server)?;
        start_reloading(server.clone(), serving, api_changes, machines_changes)?;
        tokens::start_cleaning(&server)?;
        readiness::start_checking(&server)?;
        if server.config.features.bind_node_name {
            approver::start(&server)?;
        }
        let Config { source, identity, .. } = &server.config;
        let (version, address) = (crate::VERSION, socket.local_addr()?);
        info!("version {version} listening on {address} for {} machines of {}", source.name, identity.cluster_name);
        Listener::new(socket, server, &supervisor)?.run()
    };
    serve().or_give_up()?;
    info!("stopped");
    Ok(())
}

fn check_features(features: Features, proof: ProofKind) -> Result<()> {
    ensure!(
        features.verify_client_cert || proof == ProofKind::Fresh,
        "verify-client-cert=false needs a source with a fresh proof: not x509, alwaysallow or --aws-identity-cert"
    );
    ensure!(
        features.verify_ip || proof != ProofKind::Replayable,
        "verify-ip=false cannot be used with --aws-identity-cert, whose documents can be replayed"
    );
    Ok(())
}

/// `None` if told to stop meanwhile.
fn wait_for_certificates(config: &Config, api: &Api, supervisor: &Supervisor) -> Result<Option<(Serving, TlsSet)>> {
    let deadline = Deadline::after(config.certificate_ttl);
    // Files that appear while we wait may be caught half written.
    let mut settling: Option<Deadline> = None;
    while !supervisor.wants_stop() {
        match Serving::load(config, api) {
            Ok(loaded) => return Ok(Some(loaded)),
            Err(error) if files::is_missing(&error) && !deadline.passed() => {
                if settling.replace(Deadline::after(RELOAD_INTERVAL * 2)).is_none() {
                    info!("waiting up to {}: {error:#}", humantime::format_duration(config.certificate_ttl));
                    supervisor.allow_start_to_take(config.certificate_ttl + Duration::from_secs(60));
                }
            }
            Err(_) if !deadline.passed() && settling.is_some_and(|until| !until.passed()) => {}
            Err(error) => return Err(error),
        }
        thread::sleep(Duration::from_millis(200));
    }
    Ok(None)
}

fn start_reloading(server: Arc<Server>, mut serving: Serving, mut api: Changes, mut machines: Changes) -> Result<()> {
    repeat("reload", move || {
        thread::sleep(RELOAD_INTERVAL);
        if api.settled() {
            let outcome = Api::connect(server.config.kubeconfig.as_deref()).map(|connected| {
                api = Changes::watch(connected.files.clone());
                server.api.set(connected);
                server.readiness.doubt();
            });
            server.report_reload(metrics::Reloaded::Kubernetes, outcome);
        }
        if let Some(path) = server.config.machines.as_deref().filter(|_| machines.settled()) {
            server.report_reload(metrics::Reloaded::Machines, read_machines(path).map(|it| server.machines.set(it)));
        }
        if let Some(outcome) = serving.refresh(&server) {
            server.report_reload(metrics::Reloaded::Tls, outcome.map(|set| server.tls.set(set)));
        }
    })
}

fn read_machines(path: &Path) -> Result<Machines> {
    Machines::read(path).inspect(|machines| info!("{}: {}", path.display(), machines.summary()))
}

impl Server {
    fn report_reload(&self, what: metrics::Reloaded, outcome: Result<()>) {
        match &outcome {
            Ok(()) => info!("reloaded the {} configuration", what.label()),
            Err(error) => error!("keeping the last good {} configuration: {error:#}", what.label()),
        }
        self.metrics.record_reload(what, outcome.is_ok());
    }
}
