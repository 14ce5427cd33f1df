//! The server. This file starts its parts and hands each the few things that it uses.
//!
//! # One join
//!
//! 1. `transport` accepts the connection, does TLS and HTTP, and hands the request to `join`.
//! 2. `join::routes` picks the node's identity source from `sources`, and checks its client certificate. If the
//!    source needs a challenge, the node gets one first, and comes back with its proof on the same connection.
//! 3. `join::request` runs on a worker thread. The source turns the proof into a `Machine`, which has the one node
//!    name that it may have. `admission` checks that against the bans, the machines file (`inventory`), and any
//!    Node of that name.
//! 4. `tokens` creates a bootstrap token whose groups carry the name and the machine. `join::outcome` writes the
//!    audit line and the answer.
//! 5. Kubelet asks Kubernetes for a certificate with that token. Every replica sees the request in `csr`, and one of
//!    them approves it if it is for the token's name and `admission` still agrees. Kubernetes signs it.
//! 6. Kubelet registers its Node. `nodes` marks it with the machine and gives it its labels, and `tokens` deletes
//!    the token. If the machine is banned later, the mark tells `nodes` which name to shut out.
//!
//! Beside that, `tls` keeps the server's own certificate, `files` follows changes on disk, and `ops` has
//! readiness, metrics, the audit log and signals.

mod admission;
mod config;
pub mod csr;
mod files;
mod inventory;
mod join;
mod nodes;
mod ops;
mod sources;
mod tls;
mod tokens;
pub mod transport;

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use log::info;

pub use config::{Config, Features, ServingSource};
pub use tls::MAX_NAMES;

use crate::base::failure::{Failure, OrFail};
use crate::base::time::unix_seconds;
use crate::identity::Naming;
use csr::{ClientCsrs, ClientCsrsSettings, ServingCsrs, ServingCsrsSettings};
use files::{KubernetesFiles, MachinesFile, TlsFiles};
use join::{CertificateRule, ClusterInfoSource, Gate, Probes, RefusalEvents, Reporter, Routes};
use nodes::{Keeper, Nodes, NodesSettings};
use ops::{Checker, Extra, Extras, Metrics, Needs, Readiness, Reloaded, Reloader, WatchedFiles, supervisor};
use sources::Sources;
use tls::Tls;
use tokens::Tokens;
use transport::{Listener, Service, Stop, Workers};

/// What is read before any part starts, so that a mistake in the configuration ends the server at once.
struct Loaded {
    kubernetes: KubernetesFiles,
    machines: MachinesFile,
    tls: TlsFiles,
    sources: Sources,
    socket: std::net::TcpListener,
}

pub fn run(config: Config) -> Result<(), Failure> {
    let (stop, reloader) = (Arc::new(Stop::new().or_give_up()?), Arc::new(Reloader::default()));
    let (on_stop, on_reload) = (stop.clone(), reloader.clone());
    supervisor::handle_signals(move || on_stop.request(), move || on_reload.request()).or_give_up()?;
    let metrics = Arc::new(Metrics::default());
    metrics.started.set(unix_seconds(SystemTime::now()));

    if let Some(loaded) = load(&config, &metrics, &stop)? {
        serve(&config, loaded, metrics, reloader, &stop).or_give_up()?;
    }
    info!("stopped");
    Ok(())
}

/// `None` if the server is told to stop while it waits for its certificate.
fn load(config: &Config, metrics: &Arc<Metrics>, stop: &Stop) -> Result<Option<Loaded>, Failure> {
    let kubernetes = KubernetesFiles::read(config.kubeconfig.as_deref(), metrics).or_misconfigured()?;
    let machines = MachinesFile::read(config.machines.as_deref(), metrics).or_misconfigured()?;
    let sources = Sources::start(&config.sources, &config.identity)?;

    let settings = tls::Settings {
        certificate: config.serving.certificate.clone(),
        key: config.serving.key.clone(),
        issue_for: config.serving.issue_for.clone(),
        client_ca: config.client_ca.clone(),
        certificates_name_nodes: config.sources.iter().any(|source| source.naming == Naming::ClientCertificate),
    };
    let (watched, api) = (WatchedFiles::new(Reloaded::Tls, settings.paths(), metrics), kubernetes.api.get());
    let tls =
        Tls::wait_for_files(settings, &api.roots, metrics.clone(), config.wait_for_tls_files, &|| stop.is_requested())?;
    let Some(tls) = tls.map(|tls| TlsFiles { tls, watched, masters: Arc::default() }) else { return Ok(None) };

    let socket = transport::bind(&config.listen).or_misconfigured()?;
    Ok(Some(Loaded { kubernetes, machines, tls, sources, socket }))
}

/// Returns once the server has been told to stop, and has finished.
fn serve(config: &Config, loaded: Loaded, metrics: Arc<Metrics>, reloader: Arc<Reloader>, stop: &Stop) -> Result<()> {
    let Loaded { mut kubernetes, mut machines, mut tls, sources, socket } = loaded;
    let (api, inventory, features) = (kubernetes.api.clone(), machines.inventory(), config.features);
    let (readiness, extras) = (Arc::new(Readiness::default()), Arc::new(Extras::default()));

    // Whether we may issue tokens, and what else the grant allows.
    sources.check_access(readiness.clone())?;
    Checker::start(needs(config), api.clone(), readiness.clone(), extras.clone())?;

    // Tokens, and the Nodes that come of them.
    let tokens = Tokens::start(api.clone(), metrics.clone(), config.token_ttl, features.bind_node_name)?;
    let spent_tokens = tokens.clone();
    let nodes = Nodes::start(NodesSettings {
        api: api.clone(),
        inventory: inventory.clone(),
        extras: extras.clone(),
        needs_addresses: features.serving_certificates,
        on_registration: Box::new(move |name| spent_tokens.note_registration(name)),
    })?;
    let shut_outs = Keeper {
        api: api.clone(),
        inventory: inventory.clone(),
        nodes: nodes.clone(),
        extras: extras.clone(),
        metrics: metrics.clone(),
        sources: sources.names(),
    }
    .start()?;
    if config.serving.issue_for.is_some() {
        tls.masters.follow(&api)?;
    }

    // Certificates.
    let client_csrs = features.bind_node_name.then(|| {
        ClientCsrs::start(ClientCsrsSettings {
            api: api.clone(),
            inventory: inventory.clone(),
            nodes: nodes.clone(),
            shut_outs: shut_outs.clone(),
            tokens: tokens.clone(),
            readiness: readiness.clone(),
            metrics: metrics.clone(),
            features,
        })
    });
    let serving_csrs = features.serving_certificates.then(|| {
        ServingCsrs::start(ServingCsrsSettings {
            api: api.clone(),
            inventory: inventory.clone(),
            sources: sources.clone(),
            nodes: nodes.clone(),
            shut_outs: shut_outs.clone(),
            extras: extras.clone(),
            metrics: metrics.clone(),
            networks: config.node_networks.clone(),
        })
    });
    let (client_csrs, serving_csrs) = (client_csrs.transpose()?, serving_csrs.transpose()?);

    // Answering nodes' requests.
    let (workers, tls_set) = (Workers::new(sources.joins_at_once())?, tls.tls.current.clone());
    let watched_workers = workers.clone();
    let routes = Routes {
        gate: Arc::new(Gate {
            api: api.clone(),
            inventory,
            shut_outs,
            tokens: tokens.clone(),
            readiness: readiness.clone(),
            reporter: Reporter { metrics: metrics.clone(), events: RefusalEvents::start(api.clone(), extras.clone())? },
            features,
            timeout: config.authorization_timeout,
        }),
        sources: sources.clone(),
        tls: tls_set.clone(),
        certificate_rule: CertificateRule {
            is_always_needed: features.verify_client_cert,
            shared_name: config.identity.client_common_name.clone(),
        },
        cluster_info: Arc::new(ClusterInfoSource::new(api.clone(), config.api_url.clone())),
        probes: Probes {
            readiness: readiness.clone(),
            extras,
            metrics: metrics.clone(),
            is_stuck: Box::new(move || watched_workers.are_stuck() || client_csrs.iter().any(|csrs| csrs.is_stuck())),
        },
    };
    let service = Service {
        handler: Box::new(routes),
        tls: Box::new(move || tls_set.get().config.clone()),
        on_failed_handshake: Box::new(move || metrics.failed_handshakes.add_one()),
        job_timeout: config.authorization_timeout,
    };

    // Changes on disk.
    reloader.start(move |is_requested| {
        kubernetes.reload_if_due(is_requested, &readiness);
        if machines.reload_if_due(is_requested) {
            nodes.note_new_inventory();
            serving_csrs.iter().for_each(|csrs| csrs.note_new_inventory());
        }
        tls.reload_if_due(is_requested, &api.get());
    })?;

    let (version, address, names) = (crate::VERSION, socket.local_addr()?, sources.names().join(" and "));
    info!("version {version} listening on {address} for {names} machines of {}", config.identity.cluster_name);
    let listener = Listener::new(socket, service, workers, stop)?;
    supervisor::announce_start();
    listener.run()?;
    tokens.clean_up();
    Ok(())
}

fn needs(config: &Config) -> Needs {
    let is_wanted = |extra: &Extra| match extra {
        Extra::NodeWatch | Extra::ShutOut | Extra::NodeUpdates | Extra::Events => true,
        Extra::ServingCertificates => config.features.serving_certificates,
        Extra::ClusterInfo => config.api_url.is_none(),
    };
    Needs {
        binds_names: config.features.bind_node_name,
        follows_masters: config.serving.issue_for.is_some(),
        extras: Extra::ALL.into_iter().filter(is_wanted).collect(),
    }
}
