//! The last release, which `tests/lab/released` builds.

use std::path::{Path, PathBuf};

use super::{Cluster, Run, binary};

pub fn released_binary() -> Result<PathBuf, String> {
    let path = std::env::var_os("RELEASED_BIN").filter(|path| !path.is_empty());
    path.map(PathBuf::from).ok_or("needs RELEASED_BIN, from tests/lab/released".into())
}

impl Cluster {
    /// Applies the grant of another build.
    pub fn grant_with(&self, program: &Path) {
        binary(&["grant", "--kubeconfig", &self.file("admin.kubeconfig")]).with_program(program).finish().succeeds();
        self.write_server_kubeconfig();
    }
}
