//! The server: checks proofs, issues tokens, and approves the CSRs made with them.

pub mod admission;
mod agenda;
mod approver;
mod audit;
pub mod binding;
mod config;
mod join;
mod masters;
mod metrics;
mod readiness;
mod reload;
mod routes;
mod serving;
mod supervisor;
mod tokens;
pub mod transport;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use log::info;

pub use config::{Config, Features, ServingSource};
pub use serving::MAX_NAMES;

use crate::base::failure::{Failure, FailureKind, OrFail};
use crate::base::files::{self, Changes};
use crate::base::sync::Current;
use crate::base::time::Deadline;
use crate::identity::{Authorizer, ProofKind};
use crate::inventory::Machines;
use crate::kube::Api;
use metrics::Metrics;
use readiness::Readiness;
use serving::{Serving, TlsSet};
use tokens::Tokens;
pub use transport::http;
use transport::{Listener, Service, Stop, Workers};

/// What the threads share. None of it is stored anywhere.
pub struct Server {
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
    let stop = Arc::new(Stop::new().or_give_up()?);
    let stopper = stop.clone();
    supervisor::handle_signals(move || stopper.request(), || ()).or_give_up()?;
    let api = Api::connect(config.kubeconfig.as_deref()).or_misconfigured()?;
    let ServingSource { certificate, key, .. } = &config.serving;
    let watched = reload::Watched {
        kubernetes: Changes::watch(api.files.clone()),
        machines: Changes::watch(config.machines.iter().cloned().collect()),
        tls: Changes::watch([certificate, key].into_iter().chain(&config.client_ca).cloned().collect()),
    };
    let machines = config.machines.as_deref().map(reload::read_machines).transpose().or_misconfigured()?;
    let authorizer = (config.sources[0].authorizer)(&config.identity)?;
    check_features(config.features, authorizer.proof_kind()).or_misconfigured()?;
    let Some((serving, tls)) = wait_for_certificates(&config, &api, &stop)? else {
        return Ok(());
    };
    let socket = transport::bind(&config.listen).or_misconfigured()?;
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
    let serve = || {
        serving.follow_masters(&server)?;
        reload::start(server.clone(), serving, watched)?;
        tokens::start_cleaning(&server)?;
        readiness::start_checking(&server)?;
        if server.config.features.bind_node_name {
            approver::start(&server)?;
        }
        let (source, identity) = (server.config.sources[0], &server.config.identity);
        let (version, address) = (crate::VERSION, socket.local_addr()?);
        info!("version {version} listening on {address} for {} machines of {}", source.name, identity.cluster_name);
        let (for_tls, for_metrics) = (server.clone(), server.clone());
        let service = Service {
            job_timeout: server.config.authorization_timeout,
            tls: Box::new(move || for_tls.tls.get().config.clone()),
            on_failed_handshake: Box::new(move || for_metrics.metrics.failed_handshakes.add_one()),
            handler: Box::new(server),
        };
        supervisor::announce_start();
        Listener::new(socket, service, Workers::new()?, &stop)?.run()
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
fn wait_for_certificates(config: &Config, api: &Api, stop: &Stop) -> Result<Option<(Serving, TlsSet)>, Failure> {
    let deadline = Deadline::after(config.certificate_ttl);
    let mut settling: Option<Deadline> = None;
    while !stop.is_requested() {
        match Serving::load(config, api) {
            Ok(loaded) => return Ok(Some(loaded)),
            Err(error) if files::is_missing(&error) && !deadline.passed() => {
                if settling.replace(Deadline::after(files::TIME_TO_BE_WRITTEN)).is_none() {
                    info!("waiting up to {}: {error:#}", humantime::format_duration(config.certificate_ttl));
                    supervisor::allow_start_to_take(config.certificate_ttl + Duration::from_secs(60));
                }
            }
            Err(_) if !deadline.passed() && settling.is_some_and(|until| !until.passed()) => {}
            Err(error) if files::is_missing(&error) && settling.is_some() => {
                return Err(FailureKind::GaveUp.because(error));
            }
            Err(error) => return Err(FailureKind::WrongConfiguration.because(error)),
        }
        thread::sleep(Duration::from_millis(200));
    }
    Ok(None)
}
