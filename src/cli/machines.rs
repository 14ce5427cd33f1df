use std::path::PathBuf;

use argh::{ArgsInfo, FromArgs};

use super::output::{print, say};
use crate::admin::machines::output;
use crate::admin::{Kubeconfig, Say, machines};
use crate::base::failure::{Failure, OrFail};
use crate::inventory;

/// Compare a machines file with the cluster: who has joined, who is banned, and who is waiting to be enrolled.
#[derive(FromArgs, ArgsInfo)]
#[argh(subcommand, name = "machines")]
pub struct Flags {
    /// the machines file
    #[argh(positional)]
    file: PathBuf,
    /// only list the file's bad lines, which needs no cluster
    #[argh(switch)]
    check: bool,
    /// print JSON in place of the table
    #[argh(switch)]
    json: bool,
    /// an administrator's kubeconfig; default: as for kubectl, the files in $KUBECONFIG or else ~/.kube/config
    #[argh(option, arg_name = "file")]
    kubeconfig: Option<PathBuf>,
    /// the kubeconfig's context; default: its current one
    #[argh(option, arg_name = "name")]
    context: Option<String>,
}

impl Flags {
    pub fn run(self) -> Result<(), Failure> {
        if self.check && self.json {
            return Err(anyhow::anyhow!("give --check or --json, not both")).or_misconfigured();
        }
        let text = inventory::read_text(&self.file).or_misconfigured()?;
        let show_bad_line: Say = if self.json { &|line| log::error!("{line}") } else { &say };
        let machines = machines::check(&text, &self.file, show_bad_line).or_misconfigured()?;
        if self.check {
            return print(machines.summary());
        }
        let rows = machines::compare(&machines, &text, &Kubeconfig { file: self.kubeconfig, context: self.context })?;
        print(if self.json { output::json(&rows) } else { output::table(&rows) })
    }
}
