use std::path::PathBuf;

use argh::{ArgsInfo, FromArgs};

use super::output::say;
use crate::admin::{Kubeconfig, uninstall};
use crate::base::failure::Failure;

/// Remove from a cluster what install or grant made. Joined nodes keep working.
#[derive(FromArgs, ArgsInfo)]
#[argh(subcommand, name = "uninstall")]
pub struct Flags {
    /// go on even though banned nodes that are shut out will get back in
    #[argh(switch)]
    force: bool,
    /// an administrator's kubeconfig; default: as for kubectl, the files in $KUBECONFIG or else ~/.kube/config
    #[argh(option, arg_name = "file")]
    kubeconfig: Option<PathBuf>,
    /// the kubeconfig's context; default: its current one
    #[argh(option, arg_name = "name")]
    context: Option<String>,
}

impl Flags {
    pub fn run(self) -> Result<(), Failure> {
        uninstall::run(&Kubeconfig { file: self.kubeconfig, context: self.context }, self.force, &say)
    }
}
