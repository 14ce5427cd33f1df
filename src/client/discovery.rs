//! Finds out which cluster this node belongs to: from its own settings, or else from the server.

use anyhow::{Context, Result};
use log::warn;

use super::cluster::Cluster;
use super::config::Config;
use super::following::{Destination, Following, Known};
use super::servers::{EarlierRounds, ask_for_cluster, conclude, round};
use super::tls_files::TlsFiles;
use crate::base::failure::{Failure, OrFail};
use crate::base::time::Deadline;
use crate::pki::{CaPin, Certificate, pem};

/// What a joined node has to go by. It goes on without the server's answer.
pub fn for_a_joined_node<'a>(
    config: &Config,
    known: &'a Known,
    pinned: Option<Vec<Certificate>>,
    deadline: Deadline,
) -> Following<'a> {
    let told = pem::read_certificates(&config.server_ca)
        .and_then(|roots| ask_servers(config, &roots, deadline).map_err(|failure| failure.error))
        .inspect_err(|error| warn!("cannot ask the server whether the cluster has changed: {error:#}"));
    let following = Following::new(known, told.ok(), pinned);
    following.refusal.iter().for_each(|refusal| warn!("{refusal}"));
    following
}

/// The address and CA that go with a new token.
pub fn for_a_token(
    config: &Config,
    files: &TlsFiles,
    known: &Known,
    deadline: Deadline,
) -> Result<Destination, Failure> {
    if let (Some(url), Some(roots)) = (&config.api_url, &files.api_roots) {
        return Ok(Destination::fixed(Cluster { url: url.clone(), roots: roots.clone() }));
    }
    let choose = |told| {
        Following::new(known, told, files.api_roots.clone()).for_a_token(&|it| it.check_answers(deadline).map(drop))
    };
    let remedy = match config.api_ca {
        Some(_) => "cannot use the API server that the server names, under the CA in --kubeapi-ca",
        None => "cannot use the cluster that the server names in its --kubeapi-url, or in kube-public/cluster-info",
    };
    match ask_servers(config, &files.server_roots, deadline) {
        Ok(told) => choose(Some(told)).context(remedy).or_give_up(),
        // A server that cannot say where the cluster is may still give a token for it.
        Err(failure) => choose(None).or(Err(failure)),
    }
}

fn ask_servers(config: &Config, roots: &[Certificate], deadline: Deadline) -> Result<(Cluster, Vec<CaPin>), Failure> {
    let first = &mut EarlierRounds::default();
    conclude(round(&config.servers, Some(first), deadline, &mut |target| ask_for_cluster(target, roots))?)
}
