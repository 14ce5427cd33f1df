//! CPU time and memory, as the kernel counts them.

use std::fmt;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::time::ClockId;
use nix::unistd::Pid;

use crate::support::*;

/// The medians of a command's runs, and its largest peak of memory.
#[derive(Clone, Copy)]
pub struct Cost {
    pub cpu_ms: f64,
    pub wall_ms: f64,
    pub peak_mib: f64,
}

impl Cost {
    /// `command` also does whatever must come before each run.
    pub fn of(runs: usize, mut command: impl FnMut() -> Command) -> Self {
        let children_ms = || {
            let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
            (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e3
        };
        let (mut cpu, mut wall) = (Vec::new(), Vec::new());
        for _ in 0..runs {
            let mut command = command();
            let (before, started) = (children_ms(), Instant::now());
            assert!(command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success(), "{command:?}");
            wall.push(started.elapsed().as_secs_f64() * 1e3);
            cpu.push(children_ms() - before);
        }
        // The kernel starts a child's peak at its parent's size, so `time`, which is small, has to be the parent.
        let peaks = (0..runs.min(5)).map(|_| {
            let report = command().under(&["time", "-f", "%M"]).finish().succeeds().stderr;
            report.lines().last().unwrap().parse::<f64>().unwrap() / 1024.0
        });
        Self { peak_mib: peaks.fold(0.0, f64::max), cpu_ms: median(cpu), wall_ms: median(wall) }
    }

    pub fn print(self, what: &str, against: Option<(&str, Self)>) -> Self {
        let ratios = against.map(|(name, other)| {
            format!(
                "  = {:.2} x the CPU and {:.2} x the time of {name}",
                self.cpu_ms / other.cpu_ms,
                self.wall_ms / other.wall_ms
            )
        });
        println!("{what:<34}{self}{}", ratios.unwrap_or_default());
        self
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:7.2} ms CPU {:7.2} ms wall {:5.1} MiB", self.cpu_ms, self.wall_ms, self.peak_mib)
    }
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Like [`in_parallel`], and returns what `work` gave for each number.
pub fn collect_in_parallel<T: Send + Sync>(count: usize, width: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let results: Vec<_> = (0..count).map(|_| OnceLock::new()).collect();
    in_parallel(count, width, |number| _ = results[number].set(work(number)));
    results.into_iter().flat_map(OnceLock::into_inner).collect()
}

pub fn cpu_ms(server: &Server) -> f64 {
    process_cpu_ms(server.id())
}

pub fn process_cpu_ms(id: u32) -> f64 {
    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(id as i32)).unwrap();
    std::time::Duration::from(clock.now().unwrap()).as_secs_f64() * 1e3
}

pub const KEY_KINDS: [(&str, &str); 2] = [("P-256", Lab::P256), ("RSA-2048", "rsa:2048")];

/// A lab in which the CA, the server and the client all have this kind of key.
pub fn lab_with(key_kind: &str) -> Lab {
    let lab = Lab::new();
    lab.openssl(&format!("req -x509 -nodes -newkey {key_kind} -subj /CN=ca -keyout ca-key.pem -out ca.pem"));
    lab.issue("server", key_kind, "/CN=server", Lab::SERVER_USE, 1);
    lab.issue("client", key_kind, "/CN=node-authorizer-client", Lab::CLIENT_USE, 1);
    lab
}

/// A server that reaches the API server through `url`.
pub fn server_through(cluster: &Cluster, lab: &Lab, url: &str) -> Server {
    lab.server(cluster, "alwaysallow", &["--kubeconfig", &cluster.kubeconfig_through(lab, url)])
}
