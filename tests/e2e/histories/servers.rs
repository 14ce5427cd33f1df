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

    fn is_awake(&self) -> bool {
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
        self.load(lab);
    }

    /// Lets the server catch up, and keeps its file as it is until [`Self::release_file`]. Returns that file.
    pub fn pin_file(&self, lab: &Lab) -> Option<File> {
        self.pod.hold_volumes(true);
        if !self.has_wrong_file {
            self.pod.sync_volumes();
        }
        self.load(lab)
    }

    pub fn release_file(&self) {
        self.pod.hold_volumes(self.has_wrong_file);
    }

    /// `None` if the server does not run, or does not take the file that is in its volume.
    fn load(&self, lab: &Lab) -> Option<File> {
        if !self.is_awake() {
            return None;
        }
        let text = self.pod.machines_file();
        let sample = format!("node_authorizer_machines_file_info{{sha256=\"{}\"}} 1", sha256_hex(text.as_bytes()));
        self.pod.signal(Signal::SIGHUP);
        happens_within(TIME_TO_LOAD, || lab.get(&self.pod, "/metrics").body.contains(&sample)).then_some(File(text))
    }

    pub fn mend(&mut self, lab: &Lab) {
        self.has_wrong_file = false;
        self.release_file();
        self.pod.sync_volumes();
        if std::mem::take(&mut self.is_frozen) {
            self.pod.signal(Signal::SIGCONT);
        }
        if !self.pod.is_running() {
            self.restart();
        }
        lab.await_readiness(&self.pod, 200);
    }
}
