//! Kubelet's credentials on the disk, and which of them have to go.

mod aside;
mod cert_dir;
mod kubeconfig;
mod others;
mod pair;
mod pointing;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use super::cluster::{ApiAnswer, Cluster};
use super::config::Config;
use super::verdict::is_for_another_name;
use crate::base::time::Deadline;
use crate::kube::kubeconfig::Access;
use crate::protocol::NodeName;
pub use aside::Move;
pub use cert_dir::relink;
use cert_dir::{CLIENT, CertDir, SERVING};
use kubeconfig::Kubeconfig;
pub use others::{left_its_token_unused, reason_to_step_aside};
pub use pair::Pair;
pub use pointing::{pins_on_disk, point_at};

/// Where kOps and kubeadm keep kubelet's kubeconfig.
pub const USUAL_KUBECONFIGS: [&str; 2] = ["/var/lib/kubelet/kubeconfig", "/etc/kubernetes/kubelet.conf"];
const USUAL_CERT_DIR: &str = "/var/lib/kubelet/pki";

/// A reading of kubelet's files. Making one changes nothing.
pub struct Disk {
    places: Vec<PathBuf>,
    pub kubeconfig: Option<Kubeconfig>,
    /// The certificate that the kubeconfig loads, or why kubelet will turn to the bootstrap kubeconfig.
    pub configured: Result<Pair, String>,
    pub cert_dir: CertDir,
    /// Broken files that would keep kubelet from starting, and so have to be moved aside.
    pub damaged: Vec<Move>,
}

impl Disk {
    pub fn read(config: &Config) -> Self {
        let places = config.kubelet_kubeconfigs.clone();
        let kubeconfig = newest(&places).and_then(Kubeconfig::read);
        let describe = |error: &anyhow::Error| format!("{error:#}");
        let configured = kubeconfig.as_ref().map_err(describe).and_then(|it| it.pair().map_err(|it| describe(&it)));
        let kubeconfig = kubeconfig.ok();
        let folder = config.kubelet_cert_dir.clone().or_else(|| kubeconfig.as_ref()?.cert_dir());
        let mut cert_dir = CertDir::read(folder.unwrap_or(USUAL_CERT_DIR.into()));
        let mut damaged = std::mem::take(&mut cert_dir.damaged);
        // A container runtime makes a folder when it is asked to mount a file that is missing.
        for place in places.iter().filter(|place| place.read_dir().is_ok_and(|mut entries| entries.next().is_none())) {
            let why = "kubelet cannot write its kubeconfig over a folder".to_owned();
            damaged.push(Move { files: vec![place.clone()], why });
        }
        Self { places, kubeconfig, configured, cert_dir, damaged }
    }

    /// The client certificate that kubelet would present. It prefers one in its folder that has not expired.
    pub fn pair(&self) -> Option<&Pair> {
        let stored = self.cert_dir.client.as_ref();
        stored.filter(|stored| stored.expires() >= SystemTime::now()).or(self.configured.as_ref().ok()).or(stored)
    }

    /// Kubelet's kubeconfig, with the certificate that kubelet would present.
    pub fn access(&self) -> Result<Access> {
        let access = self.kubeconfig.as_ref().context("kubelet has no kubeconfig")?.access()?;
        let credential = self.pair().and_then(|pair| pair.credential.clone());
        Ok(Access { credential: Some(credential.context("kubelet's key is of a kind that we cannot use")?), ..access })
    }

    /// A certificate that we cannot present is taken as accepted where its CA is the cluster's.
    pub fn try_certificate(&self, cluster: &Cluster, deadline: Deadline) -> ApiAnswer {
        if self.pair().is_some_and(|pair| pair.credential.is_none() && pair.is_from(&cluster.roots)) {
            return cluster.check_answers(deadline).map_or_else(ApiAnswer::Missing, |_| ApiAnswer::Accepted);
        }
        cluster.try_certificate(self.access(), deadline)
    }

    /// The address and CA in kubelet's kubeconfig.
    pub fn cluster(&self) -> Option<Cluster> {
        self.kubeconfig.as_ref()?.cluster()
    }

    /// Fails for a kubeconfig that has other credentials too. `why` is the reason for the move.
    pub fn check_may_move(&self, why: &str) -> Result<()> {
        let Some(in_use) = self.kubeconfig.as_ref().filter(|_| self.configured.is_ok()) else { return Ok(()) };
        ensure!(
            !in_use.has_other_credentials(),
            "{why}; {} has more than a kubelet's certificate, so it is never moved",
            in_use.path.display()
        );
        Ok(())
    }

    /// All of kubelet's certificates and kubeconfigs, for when they belong to another node or another cluster.
    pub fn all_credentials(&self, why: String) -> Option<Move> {
        let kubeconfigs = self.places.iter().filter(|place| is_a_nodes_kubeconfig(place)).cloned();
        let cert_dir = &self.cert_dir;
        let pairs = [cert_dir.self_signed_files(), cert_dir.files_of(SERVING), cert_dir.files_of(CLIENT)].concat();
        let files: Vec<_> = pairs.into_iter().chain(kubeconfigs).collect();
        (!files.is_empty()).then_some(Move { files, why })
    }

    /// Makes this a reading of the disk as it will be once [`Self::all_credentials`] have been moved.
    pub fn forget_credentials(&mut self) {
        (self.kubeconfig, self.configured) = (None, Err("its files were moved aside".to_owned()));
        (self.cert_dir.client, self.cert_dir.serving, self.cert_dir.self_signed_for) = (None, None, None);
    }

    /// What would shadow a new token for this name and cluster, or would serve under another name or CA.
    pub fn in_the_way_of(&self, name: &NodeName, cluster: &Cluster) -> Option<Move> {
        let held = self.cert_dir.client.iter().chain(self.configured.as_ref().ok());
        let is_foreign = |pair: &Pair| match pair.node()? {
            other if other != *name => Some(is_for_another_name(&other, name)),
            _ if !pair.is_from(&cluster.roots) => Some(NOT_FROM_THE_CA.to_owned()),
            _ => None,
        };
        match held.into_iter().find_map(is_foreign) {
            Some(why) => self.all_credentials(why),
            None => self.stale_serving_pair(name, cluster),
        }
    }

    /// The serving certificate, if the CA that signed it is leaving the bundle.
    pub fn outdated_serving_pair(&self, name: &NodeName, new: &Cluster) -> Option<Move> {
        let old = self.cluster().filter(|old| old != new)?;
        self.cert_dir.serving.as_ref().filter(|serving| serving.is_from(&old.roots))?;
        self.stale_serving_pair(name, new)
    }

    fn stale_serving_pair(&self, name: &NodeName, cluster: &Cluster) -> Option<Move> {
        let is_stale = |issued: &Pair| issued.node().as_ref() != Some(name) || !issued.is_from(&cluster.roots);
        let mut files = Vec::new();
        if self.cert_dir.self_signed_for.as_ref().is_some_and(|other| other != name.as_str()) {
            files.extend(self.cert_dir.self_signed_files());
        }
        if self.cert_dir.serving.as_ref().is_some_and(is_stale) {
            files.extend(self.cert_dir.files_of(SERVING));
        }
        let why = format!("kubelet's serving certificate is for another name than {name}, or from another CA");
        (!files.is_empty()).then_some(Move { files, why })
    }
}

pub const NOT_FROM_THE_CA: &str = "kubelet's certificate is not from the cluster's CA";

/// If both layouts have a file, kubelet wrote the newer one last.
fn newest(places: &[PathBuf]) -> Result<&Path> {
    let written = places.iter().filter_map(|place| Some((place.metadata().ok()?.modified().ok()?, place.as_path())));
    written.max().map(|(_, place)| place).with_context(|| {
        let names: Vec<_> = places.iter().map(|place| place.display().to_string()).collect();
        format!("there is no {}", names.join(" and no "))
    })
}

/// If its certificate does not load, it is a node's only if it points into kubelet's folder.
fn is_a_nodes_kubeconfig(path: &Path) -> bool {
    Kubeconfig::read(path).is_ok_and(|kubeconfig| {
        let names_a_node = kubeconfig.pair().map(|pair| pair.node().is_some());
        !kubeconfig.has_other_credentials() && names_a_node.unwrap_or(kubeconfig.cert_dir().is_some())
    })
}
