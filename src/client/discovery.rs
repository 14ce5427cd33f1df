//! Finds out which cluster this node belongs to: from its own settings, or else from the server.

use anyhow::{Context, Result};
use log::warn;

use super::cluster::Cluster;
use super::config::Config;
use super::course;
use super::servers::{Pace, Round, ask_for_cluster};
use super::tls_files::TlsFiles;
use crate::base::failure::{Failure, FailureKind, OrFail};
use crate::base::time::Deadline;
use crate::pki::{Certificate, pem};

/// What a joined node that follows the server ought to use. With no answer, that is its `own` cluster.
pub fn cluster_to_follow(
    config: &Config,
    own: &Cluster,
    pinned: Option<Vec<Certificate>>,
    deadline: Deadline,
) -> Cluster {
    let ask = || -> Result<Cluster> {
        let roots = pem::read_certificates(&config.server_ca)?;
        ask_servers(config, &roots, deadline).map_err(|failure| failure.error)
    };
    let told = ask().inspect_err(|error| warn!("cannot ask the server whether the cluster has changed: {error:#}"));
    pin(told.unwrap_or_else(|_| own.clone()), pinned)
}

/// The address and CA that go with a new token. `own` is what kubelet's kubeconfig has held until now.
pub fn cluster_to_join(
    config: &Config,
    files: &TlsFiles,
    own: Option<&Cluster>,
    deadline: Deadline,
) -> Result<Cluster, Failure> {
    if let (Some(url), Some(roots)) = (&config.api_url, &files.api_roots) {
        return Ok(Cluster { url: url.clone(), roots: roots.clone() });
    }
    let working = |told| course::joining(own, &pin(told, files.api_roots.clone()), &|it| it.check_answers(deadline));
    let remedy = match config.api_ca {
        Some(_) => "the API server that the server names does not answer under the CA in --kubeapi-ca",
        None => {
            "the API server that the server names does not answer; \
                 correct the server's --kubeapi-url, or kube-public/cluster-info"
        }
    };
    match ask_servers(config, &files.server_roots, deadline) {
        Ok(told) => working(told).context(remedy).or_give_up(),
        // A server that cannot say where the cluster is may still give a token for it.
        Err(failure) => own.and_then(|own| working(own.clone()).ok()).ok_or(failure),
    }
}

fn ask_servers(config: &Config, server_roots: &[Certificate], deadline: Deadline) -> Result<Cluster, Failure> {
    let round = Round { servers: &config.servers, deadline };
    let told = round.until_answered(&mut Pace::default(), &mut |target| ask_for_cluster(target, server_roots));
    // The question is anonymous, so a refusal is about the settings and not about this machine.
    told.map_err(|failure| match failure.kind {
        FailureKind::Refused => FailureKind::WrongConfiguration.because(failure.error),
        _ => failure,
    })
}

/// The node's own `--kubeapi-ca` wins over what the server says.
fn pin(told: Cluster, pinned: Option<Vec<Certificate>>) -> Cluster {
    Cluster { roots: pinned.unwrap_or(told.roots), url: told.url }
}
