//! Whether the server can issue tokens safely: its rights, and the policies that confine it.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use log::{error, info};
use serde_json::json;

use super::agenda::Agenda;
use super::{Server, binding, tokens};
use crate::base::sync::{Current, repeat};
use crate::base::text::is_repetition;
use crate::base::time::Deadline;
use crate::kube::Api;
use crate::kube::grant::{NotGranted, SERVICE_ACCOUNT_USER, check_installed_policies};
use crate::protocol::{Reason, Refusal};

const WHILE_READY: Duration = Duration::from_secs(60);
const WHILE_NOT_READY: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);
/// The first check delays the listener, so that the first node is not turned away.
const FIRST_CHECK_TIMEOUT: Duration = Duration::from_secs(3);

const CERTIFICATES: &str = "certificates.k8s.io";
const CSRS: &str = "certificatesigningrequests";

#[derive(Default)]
pub struct Readiness {
    state: Current<State>,
    next_check: Agenda<(), ()>,
}

#[derive(Default, PartialEq)]
enum State {
    #[default]
    Starting,
    Ready,
    Blocked(String),
}

/// Verb, API group, resource with any subresource, namespace, name.
type Right = [&'static str; 5];

impl Readiness {
    pub fn check(&self) -> Result<(), Refusal> {
        match &*self.state.get() {
            State::Ready => Ok(()),
            State::Starting => Err(Reason::Unavailable.because("the server is starting")),
            State::Blocked(cause) => Err(Reason::Unavailable.because(cause)),
        }
    }

    /// Something failed, so look again soon.
    pub fn doubt(&self) {
        self.next_check.schedule((), (), Duration::ZERO);
    }
}

pub fn start_checking(server: &Arc<Server>) -> Result<()> {
    update(server, FIRST_CHECK_TIMEOUT);
    let server = server.clone();
    repeat("readiness", move || {
        thread::sleep(WHILE_NOT_READY);
        server.readiness.next_check.take();
        update(&server, CHECK_TIMEOUT);
    })
}

fn update(server: &Server, timeout: Duration) {
    let Readiness { state, next_check } = &server.readiness;
    let before = state.get();
    let now = match examine(server, *before == State::Ready, Deadline::after(timeout)) {
        Ok(()) => State::Ready,
        Err(error) => State::Blocked(format!("{error:#}")),
    };
    match (&*before, &now) {
        (State::Ready, State::Ready) => {}
        (State::Blocked(earlier), State::Blocked(cause)) if is_repetition(earlier, cause) => {}
        (_, State::Blocked(cause)) => error!("not ready, and issuing no tokens: {cause}"),
        _ => info!("ready"),
    }
    next_check.schedule_if_absent((), (), if now == State::Ready { WHILE_READY } else { Duration::ZERO });
    state.set(now);
}

fn examine(server: &Server, was_ready: bool, deadline: Deadline) -> Result<()> {
    let api = server.api.get();
    let user = api.user_name(deadline).context("cannot use the Kubernetes API")?;
    let binds = server.config.features.bind_node_name;
    let granted = || {
        check_rights(&api, &needed_rights(server), &user, deadline)?;
        if binds {
            check_installed_policies(&api, &user, deadline)?;
        }
        if binds && !was_ready {
            tokens::check_confined_to_tokens(&api, deadline)?;
        }
        anyhow::Ok(())
    };
    granted().map_err(|error| match error.is::<NotGranted>() {
        false => error,
        true if user == SERVICE_ACCOUNT_USER => {
            anyhow!("{error}; as a cluster administrator, run `node-authorizer grant`")
        }
        true => anyhow!(
            "{error}; as a cluster administrator, run `node-authorizer grant --user={user}`, adding the users of any \
             other servers (the grant confines that user, so it must be the server's own)"
        ),
    })?;
    tokens::check_can_create(&api, None, deadline)
}

fn needed_rights(server: &Server) -> Vec<Right> {
    let mut rights = vec![["get", "", "nodes", "", ""], ["create", "", "secrets", "kube-system", ""]];
    if server.config.features.bind_node_name {
        rights.extend([
            ["delete", "", "secrets", "kube-system", ""],
            ["list", CERTIFICATES, CSRS, "", ""],
            ["watch", CERTIFICATES, CSRS, "", ""],
            ["patch", CERTIFICATES, "certificatesigningrequests/approval", "", ""],
            ["approve", CERTIFICATES, "signers", "", binding::SIGNER],
        ]);
    }
    if server.config.serving.issue_for.is_some() {
        rights.extend([["list", "", "nodes", "", ""], ["watch", "", "nodes", "", ""]]);
    }
    rights
}

fn check_rights(api: &Api, rights: &[Right], user: &str, deadline: Deadline) -> Result<()> {
    for [verb, group, target, namespace, name] in rights {
        let (resource, subresource) = target.split_once('/').unwrap_or((target, ""));
        let attributes = json!({
            "verb": verb, "group": group, "resource": resource, "subresource": subresource,
            "namespace": namespace, "name": name,
        });
        ensure!(api.may(attributes, deadline)?, NotGranted(format!("the user {user:?} may not {verb} {target}")));
    }
    Ok(())
}
