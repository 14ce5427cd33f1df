//! The cluster's address and CA bundle, which nodes fetch with `GET /cluster`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

use crate::base::agenda::Agenda;
use crate::base::sync::Current;
use crate::base::time::Deadline;
use crate::kube::cluster_info::{self, Published};
use crate::kube::{Api, Rejected};
use crate::net::BaseUrl;
use crate::pki::{CaPin, Certificate, pem};
use crate::protocol::{ClusterInfo, Refusal};

const REMEDY: &str = "give the server or the node --kubeapi-url";
/// The server's certificate lists the cluster's CAs, so we read them at this interval even when no node asks.
const LOOK_EVERY: Duration = Duration::from_secs(15);

pub struct ClusterInfoSource {
    api: Current<Api>,
    /// The value of `--kubeapi-url`. If it is set, nodes get this URL and the CAs of the server's kubeconfig, and
    /// `kube-public/cluster-info` is not read.
    own_url: Option<BaseUrl>,
    /// Anybody may ask, so one thread does all the reading, and the threads that decide joins stay free.
    pub reader: Arc<Agenda>,
    /// When the last read began, and what it gave.
    last_read: Current<Option<(Instant, Result<ClusterInfo, Refusal>)>>,
    /// The CAs that were last published.
    pub pins: Current<Vec<CaPin>>,
}

impl ClusterInfoSource {
    pub fn start(api: Current<Api>, own_url: Option<BaseUrl>) -> Arc<Self> {
        let reader = Agenda::new("cluster-info", 1);
        let source = Arc::new(Self { api, own_url, reader, last_read: Current::default(), pins: Current::default() });
        source.clone().keep_looking(Duration::ZERO);
        source
    }

    fn keep_looking(self: Arc<Self>, after: Duration) {
        let reader = self.reader.clone();
        let look = move || {
            let _ = self.get(Instant::now());
            self.keep_looking(LOOK_EVERY);
        };
        reader.schedule("look", after, Box::new(look));
    }

    /// Call this on [`Self::reader`]. The result comes from a read that began no earlier than `asked`, so requests
    /// that were waiting together share one read.
    pub fn get(&self, asked: Instant) -> Result<ClusterInfo, Refusal> {
        if let Some((began, outcome)) = &*self.last_read.get()
            && *began >= asked
        {
            return outcome.clone();
        }
        let began = Instant::now();
        let outcome = self.read().map_err(Refusal::from);
        self.last_read.set(Some((began, outcome.clone())));
        outcome
    }

    fn read(&self) -> Result<ClusterInfo> {
        let api = self.api.get();
        let Published { url, authorities } = match &self.own_url {
            Some(url) => Published { url: url.clone(), authorities: api.roots.clone() },
            None => cluster_info::read(&api, Deadline::for_one_call())
                .map_err(suggest_grant)
                .with_context(|| format!("kube-public/cluster-info is not usable, so {REMEDY}"))?
                .with_context(|| format!("the cluster has no kube-public/cluster-info; {REMEDY}"))?,
        };
        ensure!(!authorities.is_empty(), "the server's kubeconfig has no certificate-authority to pass on");
        self.pins.set(authorities.iter().map(Certificate::pin).collect());
        Ok(ClusterInfo { server: url.to_string(), certificate_authority: pem::encode_certificates(&authorities)? })
    }
}

fn suggest_grant(error: anyhow::Error) -> anyhow::Error {
    if error.is::<Rejected>() { anyhow!("{error}; run `node-authorizer grant`") } else { error }
}
