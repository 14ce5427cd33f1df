//! The builds of our own that are measured side by side.

use std::path::PathBuf;

use crate::support::*;

pub struct Build {
    pub name: &'static str,
    pub path: PathBuf,
}

pub fn ours() -> Build {
    Build { name: "ours", path: binary_path() }
}

/// Today's binary and, if there is one, the last release.
pub fn all() -> Vec<Build> {
    let released = released_binary().ok().map(|path| Build { name: "released", path });
    [ours()].into_iter().chain(released).collect()
}

impl Build {
    /// A cluster with this build's own grant.
    pub fn cluster(&self) -> Cluster {
        let cluster = Cluster::bare().unwrap();
        cluster.grant_with(&self.path);
        cluster
    }

    pub fn server(&self, cluster: &Cluster, lab: &Lab, flags: &[&str]) -> Server {
        Server::ready(&mut lab.server_command(cluster, "alwaysallow", flags).with_program(&self.path))
    }

    /// A server that reaches the API server through `url`.
    pub fn server_through(&self, cluster: &Cluster, lab: &Lab, url: &str) -> Server {
        self.server(cluster, lab, &["--kubeconfig", &cluster.kubeconfig_through(lab, url)])
    }
}
