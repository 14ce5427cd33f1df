//! Earlier releases, which `tests/lab/released` builds.

use std::path::{Path, PathBuf};

use super::{Cluster, Run, binary};

/// The last release.
pub fn released_binary() -> Result<PathBuf, String> {
    binary_named_by("RELEASED_BIN")
}

/// 0.2, of which only the client and what it has stored must still work.
pub fn second_release_binary() -> Result<PathBuf, String> {
    binary_named_by("SECOND_RELEASE_BIN")
}

/// 0.1, of which only the client and the stored files must still work.
pub fn first_release_binary() -> Result<PathBuf, String> {
    binary_named_by("FIRST_RELEASE_BIN")
}

fn binary_named_by(variable: &str) -> Result<PathBuf, String> {
    let path = std::env::var_os(variable).filter(|path| !path.is_empty());
    path.map(PathBuf::from).ok_or(format!("needs {variable}, from tests/lab/released"))
}

impl Cluster {
    /// Applies the grant of another build.
    pub fn grant_with(&self, program: &Path) {
        binary(&["grant", "--kubeconfig", &self.file("admin.kubeconfig")]).with_program(program).finish().succeeds();
        self.write_server_kubeconfig();
    }
}
