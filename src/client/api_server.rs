//! The client's one connection to the API server, and what it asks there.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use super::cluster::Cluster;
use super::patience::Wait;
use crate::base::secret::Secret;
use crate::kube::kubeconfig::Access;
use crate::kube::{Api, JSON};
use crate::net::{Http, Reply, Route, Trust};
use crate::protocol::Token;

/// One call may have to look up a name past silent name servers, and then connect over a slow link.
const LONGEST_CALL: Duration = Duration::from_secs(45);
/// A proxy or one API server of several may reject a good certificate for a moment, so we ask this many more times.
const REJECTIONS_TO_CONFIRM: usize = 2;
const PAUSE_AFTER_A_REJECTION: Duration = Duration::from_secs(1);

/// Making one opens no connection yet.
pub struct ApiServer {
    cluster: Cluster,
    caller: Caller,
    /// Remembered, because every call costs a round trip.
    minor_version: Cell<Option<u32>>,
}

enum Caller {
    /// A node that is joining. It has no credential until it gets its token.
    Joining { http: Box<Http>, authorization: Option<Secret> },
    /// Kubelet's certificate, or why we cannot present it.
    Kubelet(Result<Box<Api>>),
}

/// What an API server says to a client certificate.
pub enum ApiAnswer {
    Accepted,
    Rejected,
    /// There was no answer, or one that says nothing of the certificate.
    Inconclusive(anyhow::Error),
}

/// The reply to `/version`.
#[derive(Deserialize)]
struct Version {
    /// Some distributions write `34+`.
    minor: String,
}

impl ApiServer {
    pub fn anonymous(cluster: &Cluster) -> Result<Self> {
        let trust = Trust { roots: Some(&cluster.roots), credential: None };
        let http = Http::new(cluster.url.clone(), trust, Route::Environment)?;
        Ok(Self::new(cluster, Caller::Joining { http: Box::new(http), authorization: None }))
    }

    /// Connects as kubelet would if its kubeconfig, `access`, named this cluster.
    pub fn as_kubelet(cluster: &Cluster, access: Result<Access>) -> Self {
        let roots = Some(cluster.roots.clone()).filter(|roots| !roots.is_empty());
        let api = access.and_then(|access| Api::new(Access { server: cluster.url.clone(), roots, ..access }));
        Self::new(cluster, Caller::Kubelet(api.map(Box::new)))
    }

    fn new(cluster: &Cluster, caller: Caller) -> Self {
        Self { cluster: cluster.clone(), caller, minor_version: Cell::new(None) }
    }

    /// Later calls of an anonymous connection carry this token.
    pub fn sign_in(&mut self, token: &Token) {
        if let Caller::Joining { authorization, .. } = &mut self.caller {
            *authorization = Some(token.whole().bearer());
        }
    }

    /// Succeeds if an API server answers at the address, with a certificate from the cluster's CA.
    pub fn check_answers(&self, wait: Wait) -> Result<()> {
        let status = self.ask_for_version(wait)?.status;
        // A cluster may turn anonymous requests away, which is an answer too.
        ensure!(matches!(status, 200 | 401 | 403), "{} answers /version with status {status}", self.cluster.url);
        Ok(())
    }

    /// The minor version of Kubernetes, if an earlier answer has told it.
    pub fn known_minor_version(&self) -> Option<u32> {
        self.minor_version.get()
    }

    pub fn minor_version(&self, wait: Wait) -> Result<u32> {
        if self.minor_version.get().is_none() {
            self.ask_for_version(wait)?;
        }
        self.minor_version.get().context("the API server does not tell its version")
    }

    /// Presents kubelet's certificate. Only a rejection that repeats counts.
    pub fn try_certificate(&self, wait: Wait) -> ApiAnswer {
        for confirmations in 0..=REJECTIONS_TO_CONFIRM {
            // Once the API server has said no, the node is not healthy, and the answer is worth the wait.
            let wait = if confirmations == 0 { wait } else { wait.as_the_link_needs() };
            match self.get("/api", wait).map(|reply| reply.status) {
                Ok(200) => return ApiAnswer::Accepted,
                Ok(401) if confirmations < REJECTIONS_TO_CONFIRM => std::thread::sleep(PAUSE_AFTER_A_REJECTION),
                Ok(401) => {}
                // Every user may read /api. A 403 means that something on the way dropped the certificate.
                Ok(status) => {
                    return ApiAnswer::Inconclusive(anyhow!("{} answers /api with status {status}", self.cluster.url));
                }
                Err(error) => return ApiAnswer::Inconclusive(error),
            }
        }
        ApiAnswer::Rejected
    }

    /// For calls with kubelet's certificate, on the same connection.
    pub fn kubelets_api(&self) -> Result<&Api> {
        match &self.caller {
            Caller::Kubelet(Ok(api)) => Ok(api),
            Caller::Kubelet(Err(error)) => Err(anyhow!("{error:#}")),
            Caller::Joining { .. } => Err(anyhow!("kubelet's key is of a kind that we cannot use")),
        }
    }

    /// Makes one attempt, and returns the reply whatever its status.
    pub fn get(&self, path: &str, wait: Wait) -> Result<Reply> {
        let call = match &self.caller {
            Caller::Joining { http, authorization: None } => http.call("GET", path),
            Caller::Joining { http, authorization: Some(authorization) } => {
                http.call("GET", path).header("Accept", JSON).header("Authorization", authorization.expose())
            }
            Caller::Kubelet(_) => self.kubelets_api()?.call("GET", path),
        };
        call.once(wait.within(LONGEST_CALL).deadline).map_err(|error| wait.explain(error))
    }

    fn ask_for_version(&self, wait: Wait) -> Result<Reply> {
        let reply = self.get("/version", wait)?;
        let version = reply.json::<Version>().ok();
        self.minor_version.set(version.and_then(|version| version.minor.trim_end_matches('+').parse().ok()));
        Ok(reply)
    }
}
