//! When each CSR was decided and issued. One watch finds that out, because polling would load the API server.

use std::collections::HashMap;
use std::io::{BufRead, BufReader};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use node_authorizer::base::time::Deadline;
use node_authorizer::kube::Api;
use node_authorizer::kube::kubeconfig::Access;

use crate::support::*;

const CSRS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Stage {
    Decided,
    Issued,
}

#[derive(Default)]
pub struct Progress {
    reached: Mutex<HashMap<(String, Stage), Instant>>,
    changed: Condvar,
}

impl Progress {
    /// Follows what happens from now on, until the cluster is gone.
    pub fn watch(cluster: &Cluster) -> Arc<Self> {
        let api = Api::new(Access::read(cluster.file("admin.kubeconfig").as_ref()).unwrap()).unwrap();
        let mut version = cluster.get(&format!("{CSRS}?limit=1")).unwrap()["metadata"]["resourceVersion"].clone();
        let progress = Arc::new(Self::default());
        let recorder = progress.clone();
        std::thread::spawn(move || {
            loop {
                let path = format!("{CSRS}?watch=true&resourceVersion={}", version.as_str().unwrap());
                let Ok((_, events)) = api.call("GET", &path).stream(Deadline::after(PATIENCE), PATIENCE) else {
                    return;
                };
                for line in BufReader::new(events).lines().map_while(Result::ok) {
                    let Ok(event) = serde_json::from_str::<Value>(&line) else { break };
                    assert_ne!(event["type"], "ERROR", "{event}");
                    version = event["object"]["metadata"]["resourceVersion"].clone();
                    recorder.record(&event["object"]);
                }
            }
        });
        progress
    }

    fn record(&self, csr: &Value) {
        for (stage, field) in [(Stage::Decided, "conditions"), (Stage::Issued, "certificate")] {
            if !csr["status"][field].is_null() {
                let name = csr["metadata"]["name"].as_str().unwrap().to_owned();
                self.reached.lock().unwrap().entry((name, stage)).or_insert_with(Instant::now);
                self.changed.notify_one();
            }
        }
    }

    /// When the CSR reached the stage, or `None` if it does not within `longest`. One thread at a time may wait.
    pub fn within(&self, longest: Duration, csr: &str, stage: Stage) -> Option<Instant> {
        let key = (csr.to_owned(), stage);
        let waited =
            self.changed.wait_timeout_while(self.reached.lock().unwrap(), longest, |it| !it.contains_key(&key));
        waited.unwrap().0.get(&key).copied()
    }

    #[track_caller]
    pub fn when(&self, csr: &str, stage: Stage) -> Instant {
        self.within(PATIENCE, csr, stage).expect("a CSR is stuck")
    }

    /// When the last of these reached the stage.
    pub fn when_all(&self, csrs: &[String], stage: Stage) -> Instant {
        csrs.iter().map(|csr| self.when(csr, stage)).max().unwrap()
    }
}
