//! `uninstall`: removes what `install` or `grant` made.
//!
//! Without its policy, one of our tokens could get any node's certificate from another approver. So the order is:
//! stop the servers from making tokens, remove the tokens and their requests, and only then remove the policies.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::workload::{DAEMON_SET_PATH, DaemonSet, MACHINES_CONFIG_MAP, NAME, NAMESPACE_PATH, Named};
use super::{Kubeconfig, Say, calls};
use crate::base::failure::{Failure, OrFail};
use crate::kube::Api;
use crate::kube::grant::{Grant, Options};
use crate::kube::manifest::Object;
use crate::kube::objects::{CSRS, Csr};
use crate::kube::records::{EVENTS, MANAGED_BY, REFUSALS_QUERY};
use crate::net::{encode, form};
use crate::protocol::NodeName;
use crate::protocol::binding::GROUP;

/// Lets joined nodes renew their certificates, so it stays.
const RENEWAL_BINDING: &str = "node-authorizer-renewal";
/// The API server remembers for ten seconds that a token was valid.
const TOKEN_CACHE: Duration = Duration::from_secs(11);

pub fn run(kubeconfig: &Kubeconfig, force: bool, say: Say) -> Result<(), Failure> {
    let connection = kubeconfig.connect()?;
    let api = &connection.api;
    say(&format!("uninstalling from {} as {}", connection.server, connection.user));
    let shut_out: Vec<_> = calls::shut_out_list(api).or_give_up()?.names().iter().map(NodeName::to_string).collect();
    check_may_lift(&shut_out, force).or_misconfigured()?;
    remove_all(api, say).or_give_up()?;
    for name in &shut_out {
        say(&format!("{name} is no longer shut out"));
    }
    say(&format!("left: the ClusterRoleBinding {RENEWAL_BINDING}, which lets joined nodes renew their certificates"));
    say("left: every Node, with its labels and annotations");
    say("left: your folder, the package on the nodes, and any server that runs outside the DaemonSet");
    Ok(())
}

fn check_may_lift(shut_out: &[String], force: bool) -> Result<()> {
    ensure!(
        force || shut_out.is_empty(),
        "nothing was removed, because these banned nodes would get back in: {}; --force accepts that",
        shut_out.join(", ")
    );
    Ok(())
}

fn remove_all(api: &Api, say: Say) -> Result<()> {
    let remove = |path: &str, title: &str| {
        calls::delete(api, path)?.then(|| say(&format!("removed {title}")));
        anyhow::Ok(())
    };
    let mut grant = Grant::built_in(Options { serving_certificates: true })?.0;
    grant.retain(|object| object.name != RENEWAL_BINDING);
    let (policies, rights): (Vec<Object>, _) = grant.into_iter().partition(|it| it.kind.starts_with("Validating"));

    let daemon_set = DaemonSet::read(api)?.unwrap_or_default();
    let mut config_maps = vec![NAME, MACHINES_CONFIG_MAP];
    config_maps.extend(daemon_set.server().into_iter().flat_map(|server| server.settings_config_maps()));
    // One that was added by hand, under a name of its own, may serve other programs too.
    for name in config_maps.into_iter().filter(|name| name.starts_with(NAME)) {
        remove(&format!("{NAMESPACE_PATH}/configmaps/{}", encode(name)), &format!("ConfigMap kube-system/{name}"))?;
    }
    remove(DAEMON_SET_PATH, &format!("DaemonSet kube-system/{NAME}"))?;
    remove(&format!("{NAMESPACE_PATH}/secrets/{NAME}"), &format!("Secret kube-system/{NAME}"))?;
    rights.iter().rev().try_for_each(|object| remove(&object.path, &object.title))?;

    let mut has_policy = false;
    for policy in &policies {
        has_policy |= policy.revision(api)?.is_some();
    }
    // A server may have been making a token as it lost its right, so look again after each wait.
    let mut must_wait = remove_tokens(api, say)? || has_policy;
    while must_wait {
        say("waiting until the API server has forgotten every token");
        std::thread::sleep(TOKEN_CACHE);
        must_wait = remove_tokens(api, say)?;
    }
    remove_undecided_requests(api, say)?;
    calls::delete(api, &format!("{EVENTS}?{REFUSALS_QUERY}"))?;
    policies.iter().rev().try_for_each(|object| remove(&object.path, &object.title))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Token {
    metadata: Named,
}

/// Says whether there were any.
fn remove_tokens(api: &Api, say: Say) -> Result<bool> {
    let label = format!("{}={}", MANAGED_BY.0, MANAGED_BY.1);
    let query = form(&[("labelSelector", &label), ("fieldSelector", "type=bootstrap.kubernetes.io/token")]);
    let tokens: Vec<Token> = calls::list(api, &format!("{NAMESPACE_PATH}/secrets?{query}"))?;
    for token in &tokens {
        calls::delete(api, &format!("{NAMESPACE_PATH}/secrets/{}", encode(&token.metadata.name)))?;
        say(&format!("removed Secret kube-system/{}", token.metadata.name));
    }
    Ok(!tokens.is_empty())
}

/// A request outlives its token, and another approver could grant it once the policy has gone.
fn remove_undecided_requests(api: &Api, say: Say) -> Result<()> {
    for csr in calls::list::<Csr>(api, &format!("{CSRS}?"))? {
        if csr.is_pending() && csr.spec.groups.iter().any(|group| group == GROUP) {
            calls::delete(api, &format!("{CSRS}/{}", encode(&csr.metadata.name)))?;
            say(&format!("removed CertificateSigningRequest {}", csr.metadata.name));
        }
    }
    Ok(())
}
