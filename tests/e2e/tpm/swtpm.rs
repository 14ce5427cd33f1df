//! An emulated TPM on a Unix socket, with no resource manager.

use std::os::unix::net::UnixStream;
use std::process::Command;

use tempfile::TempDir;

use crate::support::{Background, Run, binary, program, tool, until};

pub struct Swtpm {
    process: Option<Background>,
    folder: TempDir,
    pub socket: String,
}

impl Swtpm {
    /// A new TPM, with seeds of its own.
    pub fn start() -> Result<Self, String> {
        program("swtpm")?;
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket").to_str().unwrap().to_owned();
        let mut tpm = Self { process: None, folder, socket };
        tpm.power_on("not-need-init,startup-clear");
        Ok(tpm)
    }

    /// Cuts the power, and starts the same TPM again with swtpm's `--flags`.
    pub fn power_on(&mut self, flags: &str) {
        self.process = None;
        let socket = &self.socket;
        let mut command = tool("swtpm", &["socket", "--tpm2", "--flags", flags]);
        command.args(["--tpmstate", &format!("dir={}", self.folder.path().display())]);
        command.args(["--server", &format!("type=unixio,path={socket}")]);
        command.args(["--ctrl", &format!("type=unixio,path={socket}.ctrl")]);
        let process = self.process.insert(command.start());
        until("swtpm listens", || {
            assert!(process.is_running(), "{}", process.log());
            UnixStream::connect(socket).is_ok()
        });
    }

    /// The line of a machines file that enrols this TPM, with its line end.
    pub fn enrolment(&self, name: &str) -> String {
        binary(&["identity", "--authorizer=tpm", "--tpm", &self.socket, "--node-name", name]).finish().succeeds().stdout
    }

    /// `tpm:HASH`
    pub fn identity(&self) -> String {
        self.enrolment("any").split(' ').next().unwrap().to_owned()
    }

    /// A command of tpm2-tools, such as `getcap handles-transient`, in this TPM's folder.
    pub fn tool(&self, words: &str) -> Command {
        let mut command = tool("tpm2", &words.split(' ').collect::<Vec<_>>());
        command.env("TPM2TOOLS_TCTI", format!("swtpm:path={}", self.socket)).current_dir(&self.folder);
        command
    }

    pub fn file(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().to_owned()
    }
}
