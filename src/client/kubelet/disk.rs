//! A reading of kubelet's credentials, and which of them have to go.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use super::cert_dir::{CLIENT, CertDir, SERVING};
use super::kubeconfig::Kubeconfig;
use super::pair::{Pair, wrong_name_message};
use super::paths::KubeletPaths;
use crate::base::aside::Move;
use crate::base::files;
use crate::client::cluster::Cluster;
use crate::kube::kubeconfig::Access;
use crate::protocol::NodeName;

pub const NOT_FROM_THE_CA: &str = "kubelet's certificate is not from the cluster's CA";
const USUAL_CERT_DIR: &str = "/var/lib/kubelet/pki";

/// Making a reading changes nothing.
pub struct Disk {
    pub kubeconfig: Option<Kubeconfig>,
    /// The certificate that the kubeconfig loads, or why kubelet will turn to the bootstrap kubeconfig.
    pub kubeconfig_pair: Result<Pair, String>,
    /// Whether that cause is a read error, which says nothing of what the file holds.
    pub has_read_error: bool,
    pub cert_dir: CertDir,
    /// Broken files that would keep kubelet from starting, and so have to be moved aside.
    pub damaged: Vec<Move>,
    /// Every certificate, key and kubeconfig of this node, in the order in which they are safe to move.
    credential_files: Vec<PathBuf>,
}

impl Disk {
    pub fn read(paths: &KubeletPaths) -> Self {
        let (kubeconfig, kubeconfig_pair) = match newest(&paths.kubeconfigs).and_then(Kubeconfig::read) {
            Ok(kubeconfig) => {
                let pair = kubeconfig.pair();
                (Some(kubeconfig), pair)
            }
            Err(error) => (None, Err(error)),
        };
        let folder = paths.cert_dir.clone().or_else(|| kubeconfig.as_ref()?.cert_dir());
        let cert_dir = CertDir::read(folder.unwrap_or(USUAL_CERT_DIR.into()));

        let mut damaged = cert_dir.damaged.clone();
        // A container runtime makes a folder when it is asked to mount a file that is missing.
        for place in paths.kubeconfigs.iter().filter(|place| is_an_empty_folder(place)) {
            let why = "kubelet cannot write its kubeconfig over a folder".to_owned();
            damaged.push(Move { files: vec![place.clone()], why });
        }

        let mut credential_files = Vec::new();
        // Under the same names, an operator may keep a serving certificate that is not ours to move.
        if cert_dir.self_signed_for.is_some() {
            credential_files.extend(cert_dir.self_signed_files());
        }
        credential_files.extend(cert_dir.files_of(SERVING));
        credential_files.extend(cert_dir.files_of(CLIENT));
        credential_files.extend(paths.kubeconfigs.iter().filter(|place| is_a_nodes_kubeconfig(place)).cloned());

        Self {
            kubeconfig,
            has_read_error: kubeconfig_pair.as_ref().is_err_and(files::is_read_error),
            kubeconfig_pair: kubeconfig_pair.map_err(|error| format!("{error:#}")),
            cert_dir,
            damaged,
            credential_files,
        }
    }

    /// The client certificate that kubelet would present. It prefers one in its folder that has not expired.
    pub fn pair(&self) -> Option<&Pair> {
        match (&self.cert_dir.client, &self.kubeconfig_pair) {
            (Some(stored), _) if stored.expires() >= SystemTime::now() => Some(stored),
            (_, Ok(in_kubeconfig)) => Some(in_kubeconfig),
            (expired, Err(_)) => expired.as_ref(),
        }
    }

    /// Kubelet's kubeconfig, with the certificate that kubelet would present.
    pub fn access(&self) -> Result<Access> {
        let access = self.kubeconfig.as_ref().context("kubelet has no kubeconfig")?.access()?;
        let credential = self.pair().and_then(|pair| pair.credential.clone());
        Ok(Access { credential: Some(credential.context("kubelet's key is of a kind that we cannot use")?), ..access })
    }

    /// Whether the token at `path` is still there, and kubelet has stored no certificate since it was written.
    pub fn has_not_used_token(&self, path: &Path) -> bool {
        let written = |path: &Path| path.symlink_metadata().and_then(|metadata| metadata.modified()).ok();
        let token = written(path);
        token.is_some() && self.cert_dir.files_of(CLIENT).iter().all(|file| written(file) < token)
    }

    /// The address and CA in kubelet's kubeconfig.
    pub fn cluster(&self) -> Option<Cluster> {
        self.kubeconfig.as_ref()?.cluster()
    }

    /// Fails for a kubeconfig that has other credentials too. `why` is the reason for the move.
    pub fn check_may_move(&self, why: &str) -> Result<()> {
        let Some(in_use) = self.kubeconfig.as_ref().filter(|_| self.kubeconfig_pair.is_ok()) else { return Ok(()) };
        ensure!(
            !in_use.has_other_credentials(),
            "{why}; {} has more than a kubelet's certificate, so it is never moved",
            in_use.path.display()
        );
        Ok(())
    }

    /// All of kubelet's certificates and kubeconfigs, for when they belong to another node or another cluster.
    pub fn all_credentials(&self, why: String) -> Option<Move> {
        let files = self.credential_files.clone();
        (!files.is_empty()).then_some(Move { files, why })
    }

    /// Makes this a reading of the disk as it will be once [`Self::all_credentials`] have been moved.
    pub fn forget_credentials(&mut self) {
        self.kubeconfig = None;
        self.kubeconfig_pair = Err("its files were moved aside".to_owned());
        self.cert_dir.client = None;
        self.cert_dir.serving = None;
        self.cert_dir.self_signed_for = None;
        self.credential_files.clear();
    }

    /// What would shadow a new token for this name and cluster, or would serve under another name or CA.
    pub fn in_the_way_of(&self, name: &NodeName, cluster: &Cluster) -> Option<Move> {
        let held = self.cert_dir.client.iter().chain(self.kubeconfig_pair.as_ref().ok());
        let is_foreign = |pair: &Pair| match pair.node()? {
            other if other != *name => Some(wrong_name_message(&other, name)),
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

/// If both layouts have a file, kubelet wrote the newer one last.
fn newest(places: &[PathBuf]) -> Result<&Path> {
    let mut written = Vec::new();
    for place in places {
        let time = place.metadata().and_then(|metadata| metadata.modified());
        match time.with_context(|| format!("cannot read {}", place.display())) {
            Ok(time) => written.push((time, place.as_path())),
            Err(error) if files::is_read_error(&error) => return Err(error),
            Err(_) => {}
        }
    }
    written.into_iter().max().map(|(_, place)| place).with_context(|| {
        let names: Vec<_> = places.iter().map(|place| place.display().to_string()).collect();
        format!("there is no {}", names.join(" and no "))
    })
}

fn is_an_empty_folder(path: &Path) -> bool {
    path.read_dir().is_ok_and(|mut entries| entries.next().is_none())
}

/// If its certificate does not load, it is a node's only if it points into kubelet's folder.
fn is_a_nodes_kubeconfig(path: &Path) -> bool {
    Kubeconfig::read(path).is_ok_and(|kubeconfig| {
        let names_a_node = kubeconfig.pair().map(|pair| pair.node().is_some());
        !kubeconfig.has_other_credentials() && names_a_node.unwrap_or(kubeconfig.cert_dir().is_some())
    })
}
