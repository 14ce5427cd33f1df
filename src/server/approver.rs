//! Decides the CSRs that were made with our tokens, on every replica.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use log::warn;
use serde_json::json;

use super::agenda::Agenda;
use super::{Server, admission, audit, binding};
use crate::base::sync::repeat;
use crate::base::time::Deadline;
use crate::kube::objects::{Csr, Node};
use crate::kube::watch::{Event, Watch};
use crate::net::encode;
use crate::protocol::{NodeName, Reason, Refusal, TokenId};

const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const THREADS: usize = 4;
/// The replica that issued a token goes first. The others act only if it does not.
const HEAD_START: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(2);
const DECISION_TIMEOUT: Duration = Duration::from_secs(15);
/// A CSR that is this much older than a token's life has had its token deleted long ago.
const CLEAN_UP_WINDOW: Duration = Duration::from_secs(600);

/// Kubernetes sets no limit on a CSR's name. One that is longer stays pending.
const MAX_CSR_NAME_BYTES: usize = 253;

/// Keyed by the CSR's name.
type Pending = Agenda<Arc<str>, Request>;

struct Request {
    version: Box<str>,
    token: Option<TokenId>,
    /// The name that it may have, or what is wrong with the request itself.
    checked: Result<NodeName, Box<Flaw>>,
    failed_before: bool,
}

struct Flaw {
    refusal: Refusal,
    bound_name: Option<NodeName>,
}

pub fn start(server: &Arc<Server>) -> Result<()> {
    let pending = Arc::new(Pending::default());
    for _ in 0..THREADS {
        let (server, pending) = (server.clone(), pending.clone());
        repeat("approver", move || {
            let (csr, request) = pending.take();
            if let Err(error) = decide(&server, &csr, &request) {
                if !request.failed_before {
                    warn!("cannot decide the CSR {csr}, and will keep trying: {error:#}");
                }
                server.readiness.doubt();
                pending.schedule_if_absent(csr, Request { failed_before: true, ..request }, RETRY_AFTER);
            }
        })?;
    }
    let server = server.clone();
    let mut watch =
        Watch::new(format!("{CSRS}?fieldSelector={}", encode(&format!("spec.signerName={}", binding::SIGNER))));
    repeat("csr-watch", move || {
        let mut is_news = true;
        let healthy = watch.follow(&server.api.get(), &mut |event: Event<Csr>| match event {
            Event::Listing { routine } => is_news = !routine,
            Event::Listed => is_news = true,
            Event::Present(csr) if binding::is_ours(&csr.spec) && csr.metadata.name.len() <= MAX_CSR_NAME_BYTES => {
                notice(&server, &pending, csr, is_news);
            }
            Event::Present(_) => {}
            Event::Gone(csr) => pending.cancel(&csr.metadata.name.into()),
        });
        server.metrics.record_watch(healthy);
        if !healthy {
            server.readiness.doubt();
        }
    })
}

fn notice(server: &Server, pending: &Pending, csr: Csr, is_news: bool) {
    let token = csr.spec.username.strip_prefix("system:bootstrap:").and_then(TokenId::parse);
    let wait = if token.is_some_and(|token| server.tokens.is_outstanding(token)) { Duration::ZERO } else { HEAD_START };
    let key = Arc::from(csr.metadata.name.as_str());
    let is_decided = csr.status.conditions.iter().any(|it| matches!(&*it.kind, "Approved" | "Denied" | "Failed"));
    if !is_decided {
        let flaw =
            |error| Flaw { refusal: Reason::BadCsr.because(error), bound_name: binding::bound_name(&csr.spec).ok() };
        let checked = binding::check_request(&csr.spec).map_err(|error| flaw(error).into());
        let version = csr.metadata.resource_version.into();
        return pending.schedule(key, Request { version, token, checked, failed_before: false }, wait);
    }
    pending.cancel(&key);
    let created = csr.metadata.creation_timestamp.and_then(|time| humantime::parse_rfc3339(&time).ok());
    let age = created.and_then(|created| SystemTime::now().duration_since(created).ok()).unwrap_or_default();
    if let Some(token) = token
        && is_news
        && csr.status.certificate.is_some()
        && age < server.config.token_ttl + CLEAN_UP_WINDOW
    {
        server.tokens.delete_after(token, wait);
    }
}

/// What may have changed since the token was issued.
fn check_still_admitted(
    server: &Server,
    request: &Request,
    name: &NodeName,
    node: Option<Node>,
) -> Result<(), Refusal> {
    let machines = server.machines.get();
    let holder = request.token.and_then(|token| server.tokens.holder(token));
    if holder.is_some_and(|holder| machines.bans_key(holder)) {
        return Err(Reason::Banned.because("the machine that got the token is banned"));
    }
    admission::check_not_banned(name, &machines)?;
    node.map_or(Ok(()), |node| admission::check_name_is_free(name, &node, server.config.features))
}

fn decide(server: &Server, csr: &str, request: &Request) -> Result<()> {
    let (api, deadline) = (server.api.get(), Deadline::after(DECISION_TIMEOUT));
    let (name, verdict) = match &request.checked {
        Ok(name) => (Some(name), check_still_admitted(server, request, name, api.node(name, deadline)?)),
        Err(flaw) => (flaw.bound_name.as_ref(), Err(flaw.refusal.clone())),
    };
    let (kind, message) = match &verdict {
        Ok(()) => ("Approved", "the request is for the node name that its token is bound to".to_owned()),
        Err(refusal) => ("Denied", refusal.to_string()),
    };
    // With the version, the decision lands only on the very object that was judged.
    let patch = json!({
        "metadata": {"resourceVersion": request.version},
        "status": {"conditions": [{"type": kind, "status": "True", "reason": "NodeAuthorizer", "message": message}]},
    });
    let path = format!("{CSRS}/{}/approval", encode(csr));
    let reply = api.send("PATCH", &path, "application/merge-patch+json", &patch, deadline)?;
    // Gone, or changed by another replica. If it still needs a decision, the watch brings it back.
    if matches!(reply.status, 404 | 409) {
        return Ok(());
    }
    reply.success()?;
    server.metrics.record_csr(verdict.is_ok());
    audit::Line {
        event: "csr",
        id: csr,
        source: server.config.sources[0].name,
        name: name.map(NodeName::as_str),
        outcome: if verdict.is_ok() { "approved" } else { "denied" },
        refusal: verdict.as_ref().err(),
        token: request.token,
        ..Default::default()
    }
    .write();
    Ok(())
}
