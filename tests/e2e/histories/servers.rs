//! The servers' pods, and what is wrong with each.

use std::time::Duration;

use nix::sys::signal::Signal;
use node_authorizer::pki::sha256_hex;

use super::file::File;
use crate::support::*;

/// A server has taken a file by then, or never will.
const TIME_TO_LOAD: Duration = Duration::from_secs(3);

pub struct Replica {
    pub pod: Pod,
    is_frozen: bool,
    has_wrong_file: bool,
}

impl Replica {
    pub fn start(cluster: &Cluster) -> Self {
        Self { pod: Pod::start(cluster), is_frozen: false, has_wrong_file: false }
    }

    pub fn is_awake(&self) -> bool {
        self.pod.is_running() && !self.is_frozen
    }

    pub fn is_healthy(&self) -> bool {
        self.is_awake() && !self.has_wrong_file
    }

    pub fn kill(&mut self) {
        self.pod.kill();
        self.is_frozen = false;
    }

    /// With a file that is cut off, it may end at once.
    pub fn restart(&mut self) {
        self.kill();
        self.pod.restart();
        until("the server listens or ends", || !self.pod.is_running() || self.pod.log().contains("listening on"));
        if !self.pod.is_running() {
            self.kill();
        }
    }

    pub fn freeze(&mut self) {
        if self.pod.is_running() {
            self.pod.signal(Signal::SIGSTOP);
            self.is_frozen = true;
        }
    }

    pub fn give(&mut self, file: &File, lab: &Lab) {
        self.pod.hold_volumes(true);
        self.pod.give_machines_file(&file.0);
        self.has_wrong_file = true;
        if self.is_awake() {
            self.pod.signal(Signal::SIGHUP);
            happens_within(TIME_TO_LOAD, || self.file_in_force(lab).is_some());
        }
    }

    /// Keeps the volumes as they are, or lets kubelet go on if nothing is wrong with the file.
    pub fn hold_volumes(&self, hold: bool) {
        self.pod.hold_volumes(hold || self.has_wrong_file);
    }

    pub fn mend(&mut self, lab: &Lab) {
        self.has_wrong_file = false;
        self.hold_volumes(false);
        self.pod.sync_volumes();
        if std::mem::take(&mut self.is_frozen) {
            self.pod.signal(Signal::SIGCONT);
        }
        if !self.pod.is_running() {
            self.restart();
        }
        lab.await_readiness(&self.pod, 200);
    }

    /// `None` unless it runs, and has loaded the file that is in its volume.
    pub fn file_in_force(&self, lab: &Lab) -> Option<File> {
        let text = self.pod.machines_file();
        let sample = format!("node_authorizer_machines_file_info{{sha256=\"{}\"}} 1", sha256_hex(text.as_bytes()));
        (self.is_awake() && lab.get(&self.pod, "/metrics").body.contains(&sample)).then_some(File(text))
    }
}
