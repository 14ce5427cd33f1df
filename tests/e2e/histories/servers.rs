//! The servers' pods, and what is wrong with each.

use nix::sys::signal::Signal;

use crate::support::*;

pub struct Replica {
    pub pod: Pod,
    is_frozen: bool,
    is_cut_off: bool,
}

impl Replica {
    pub fn start(cluster: &Cluster) -> Self {
        Self { pod: Pod::start(cluster), is_frozen: false, is_cut_off: false }
    }

    pub fn is_healthy(&self) -> bool {
        self.pod.is_running() && !self.is_frozen && !self.is_cut_off
    }

    pub fn kill(&mut self) {
        self.pod.kill();
        self.is_frozen = false;
    }

    pub fn restart(&mut self) {
        self.kill();
        self.pod.restart();
        self.pod.logs("listening on");
    }

    pub fn freeze(&mut self) {
        if self.pod.is_running() {
            self.pod.signal(Signal::SIGSTOP);
            self.is_frozen = true;
        }
    }

    /// It keeps the machines file that it has, and its calls arrive once it is mended.
    pub fn cut_off(&mut self) {
        self.pod.cut_off(true);
        self.is_cut_off = true;
    }

    pub fn mend(&mut self, lab: &Lab) {
        self.pod.cut_off(false);
        self.is_cut_off = false;
        if std::mem::take(&mut self.is_frozen) {
            self.pod.signal(Signal::SIGCONT);
        }
        if !self.pod.is_running() {
            self.restart();
        }
        lab.await_readiness(&self.pod, 200);
    }
}
