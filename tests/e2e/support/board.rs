//! A machine of the `key` source, with a serial number and a disk of its own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::{Cluster, Lab, Run, binary, unique};

pub struct Board {
    serial: String,
    disk: PathBuf,
}

/// Runs the command on a board with this serial number.
pub fn on_board(serial: &str, command: &mut Command) -> Command {
    let script = r#"mount -t tmpfs tmpfs /sys/firmware && mkdir -p /sys/firmware/devicetree/base &&
        printf '%s\0' "$0" >/sys/firmware/devicetree/base/serial-number && exec "$@""#;
    command.under(&["unshare", "--mount", "sh", "-c", script, serial])
}

impl Board {
    pub fn new(lab: &Lab, serial: &str) -> Self {
        let disk = PathBuf::from(lab.file(&unique("board")));
        fs::create_dir(&disk).unwrap();
        Self { serial: serial.to_owned(), disk }
    }

    /// With the lab's `ca.pem` and shared client certificate.
    pub fn client(&self, cluster: &Cluster, lab: &Lab, url: &str, arguments: &[&str]) -> Command {
        let mut client = lab.client(cluster, url, "key", arguments);
        client.env("KUBECONFIG_BOOTSTRAP", self.disk.join("bootstrap.kubeconfig"));
        on_board(&self.serial, &mut client)
    }

    /// This makes the key if the board has none yet.
    pub fn identity(&self) -> String {
        let mut command = binary(&["identity", "--authorizer=key", "--state-dir"]);
        let line = on_board(&self.serial, command.arg(&self.disk)).finish().succeeds().stdout;
        line.split(' ').next().unwrap().to_owned()
    }

    /// `None` until the client has written one.
    pub fn token(&self) -> Option<String> {
        fs::read_to_string(self.disk.join("bootstrap.kubeconfig")).ok().map(|text| Lab::token_in(&text))
    }
}
