//! `uninstall`: removes what `install` or `grant` made.
//!
//! Without its policy, one of our tokens could get any node's certificate from another approver. So the order is:
//! stop the servers from making tokens, remove the tokens and their requests, and only then remove the policies.

use std::time::Duration;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use super::cluster_file::ClusterFile;
use super::connection::Connection;
use super::old_list::{self, OldList};
use super::workload::{DAEMON_SET_PATH, DaemonSet, NAME, NAMESPACE_PATH, kubelet_config, read_data};
use super::{Kubeconfig, Say, calls};
use crate::base::failure::{Failure, OrFail};
use crate::kube::Api;
use crate::kube::grant::{Grant, Options, SERVICE_ACCOUNT_USER};
use crate::kube::manifest::Object;
use crate::kube::objects::{CSRS, Csr, SERVING_SIGNER};
use crate::kube::records::{EVENTS, MANAGED_BY, REFUSALS_QUERY};
use crate::net::{encode, form};
use crate::protocol::NodeName;
use crate::protocol::binding::GROUP;

/// Lets joined nodes renew their certificates, so it stays.
const RENEWAL_BINDING: &str = "node-authorizer-renewal";
/// The API server remembers for ten seconds that a token was valid.
const TOKEN_CACHE: Duration = Duration::from_secs(11);

/// `agrees` is asked once nothing else stands in the way.
pub fn run(kubeconfig: &Kubeconfig, force: bool, agrees: &dyn Fn() -> bool, say: Say) -> Result<(), Failure> {
    let Connection { api, server, user } = &kubeconfig.connect()?;
    let settings = read_data(api, "configmaps", NAME).or_give_up()?;
    let name = settings["CLUSTER_NAME"].as_str().unwrap_or("the cluster");
    say(&format!("uninstalling from {name} at {server} as {user}"));
    let shut_out = shut_out_subjects(api).or_give_up()?;
    let mut harms = Vec::new();
    if !shut_out.is_empty() {
        harms.push(format!("these banned nodes would get back in: {}", shut_out.join(", ")));
    }
    if kubelets_need_us(api).or_give_up()? {
        harms.push("kubelets with serverTLSBootstrap would get no more serving certificates".to_owned());
    }
    if !force && !harms.is_empty() {
        let harms = harms.join(", and ");
        return Err(anyhow!("nothing was removed, because {harms}; --force accepts that")).or_misconfigured();
    }
    if !agrees() {
        return Err(anyhow!("nothing was removed, because the answer was not yes")).or_give_up();
    }
    remove_all(api, say).or_give_up()?;
    for name in &shut_out {
        say(&format!("{name} is no longer shut out"));
    }
    remove_machines_file(api, say).or_give_up()?;
    say(&format!("left: the ClusterRoleBinding {RENEWAL_BINDING}, which lets joined nodes renew their certificates"));
    say("left: every Node, with its labels and annotations");
    say("left: your folder, the package on the nodes, and any server that runs outside the DaemonSet");
    Ok(())
}

fn shut_out_subjects(api: &Api) -> Result<Vec<String>> {
    let (names, old) = (old_list::merged_with_todays(api)?.names(), OldList::read(api)?);
    let groups = old.groups().into_iter().map(|group| format!("the group {}", group["name"]));
    Ok(names.iter().map(NodeName::to_string).chain(groups).collect())
}

/// Where the server may approve serving certificates, only kubeadm's configuration can say that kubelets want none.
fn kubelets_need_us(api: &Api) -> Result<bool> {
    let approve =
        json!({"verb": "approve", "group": "certificates.k8s.io", "resource": "signers", "name": SERVING_SIGNER});
    if !calls::user_may(api, SERVICE_ACCOUNT_USER, &[], approve)? {
        return Ok(false);
    }
    let has_asked = calls::list::<Csr>(api, CSRS)?.iter().any(|csr| csr.spec.signer_name == SERVING_SIGNER);
    Ok(has_asked || kubelet_config(api).unwrap_or_default().is_none_or(|config| config["serverTLSBootstrap"] == true))
}

/// The file may be the only copy of the enrolments, so it goes only if it has nothing but remarks.
fn remove_machines_file(api: &Api, say: Say) -> Result<()> {
    let Some(file) = ClusterFile::read(api)? else { return Ok(()) };
    let Object { path, title, .. } = file.object()?;
    if file.text.split(['\r', '\n']).any(|line| !line.trim().is_empty() && !line.trim().starts_with('#')) {
        // With the set-up on it, only the folder that made the file could take it up.
        ClusterFile::edit(api, &|file| file.setup = None)?;
        say(&format!("left: the machines file, in the {title}; a later install takes it up"));
    } else if calls::delete(api, &path)? {
        say(&format!("removed {title}"));
    }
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

    let daemon_set = DaemonSet::read(api)?;
    // One that was added by hand, under a name of its own, may serve other programs too.
    for name in [NAME].into_iter().chain(daemon_set.settings_config_maps()).filter(|name| name.starts_with(NAME)) {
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
    old_list::remove(api, say)?;
    policies.iter().rev().try_for_each(|object| remove(&object.path, &object.title))
}

/// Says whether there were any.
fn remove_tokens(api: &Api, say: Say) -> Result<bool> {
    let label = format!("{}={}", MANAGED_BY.0, MANAGED_BY.1);
    let query = form(&[("labelSelector", &label), ("fieldSelector", "type=bootstrap.kubernetes.io/token")]);
    let tokens: Vec<Value> = calls::list(api, &format!("{NAMESPACE_PATH}/secrets?{query}"))?;
    for name in tokens.iter().map(|token| calls::text(&token["metadata"]["name"])) {
        calls::delete(api, &format!("{NAMESPACE_PATH}/secrets/{}", encode(name)))?;
        say(&format!("removed Secret kube-system/{name}"));
    }
    Ok(!tokens.is_empty())
}

/// A request outlives its token, and another approver could grant it once the policy has gone.
fn remove_undecided_requests(api: &Api, say: Say) -> Result<()> {
    for csr in calls::list::<Csr>(api, CSRS)? {
        if csr.is_pending() && csr.spec.groups.iter().any(|group| group == GROUP) {
            calls::delete(api, &format!("{CSRS}/{}", encode(&csr.metadata.name)))?;
            say(&format!("removed CertificateSigningRequest {}", csr.metadata.name));
        }
    }
    Ok(())
}
