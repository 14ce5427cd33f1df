use std::path::PathBuf;

use argh::{ArgsInfo, FromArgs};

use super::{print, say};
use crate::admin::machines;
use crate::base::failure::{Failure, OrFail};
use crate::inventory;

/// Check a machines file.
#[derive(FromArgs, ArgsInfo)]
#[argh(subcommand, name = "machines")]
pub struct Flags {
    /// the machines file
    #[argh(positional)]
    file: PathBuf,
    /// only list the file's bad lines, which needs no cluster
    #[argh(switch)]
    check: bool,
}

impl Flags {
    pub fn run(self) -> Result<(), Failure> {
        let text = inventory::read_text(&self.file).or_misconfigured()?;
        let machines = machines::check(&text, &self.file, &say).or_misconfigured()?;
        let _ = self.check;
        print(machines.summary())
    }
}
