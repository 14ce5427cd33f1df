//! `/metrics`, in Prometheus' text format. Every label value comes from a fixed list.

use std::fmt::{Display, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use nix::sys::resource::{Resource, getrlimit};
use nix::time::ClockId;
use nix::unistd::{SysconfVar, sysconf};

use super::serving::TlsSet;
use crate::base::time::unix_seconds;
use crate::protocol::Reason;

#[derive(Default)]
pub struct Metrics {
    pub request_latency: Summary,
    pub authorizer_latency: Summary,
    pub token_latency: Summary,
    pub failed_handshakes: Counter,
    allowed: Counter,
    refusals: [Counter; Reason::ALL.len()],
    approved: Counter,
    denied: Counter,
    reload_failed: [AtomicBool; Reloaded::ALL.len()],
    watch_failed: AtomicBool,
    started: Started,
}

#[derive(Default)]
pub struct Counter(AtomicU64);

#[derive(Default)]
pub struct Summary {
    count: Counter,
    microseconds: AtomicU64,
}

struct Started(SystemTime);

#[derive(Clone, Copy)]
pub enum Reloaded {
    Tls,
    Machines,
    Kubernetes,
}

impl Default for Started {
    fn default() -> Self {
        Self(SystemTime::now())
    }
}

impl Reloaded {
    const ALL: [Self; 3] = [Self::Tls, Self::Machines, Self::Kubernetes];

    pub fn label(self) -> &'static str {
        ["tls", "machines", "kubernetes"][self as usize]
    }
}

impl Counter {
    pub fn add_one(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Summary {
    pub fn observe(&self, took: Duration) {
        self.count.add_one();
        self.microseconds.fetch_add(took.as_micros() as u64, Relaxed);
    }
}

impl Metrics {
    pub fn record_decision(&self, refused: Option<Reason>) {
        refused.map_or(&self.allowed, |reason| &self.refusals[reason as usize]).add_one();
    }

    pub fn record_csr(&self, approved: bool) {
        if approved { &self.approved } else { &self.denied }.add_one();
    }

    pub fn record_watch(&self, healthy: bool) {
        self.watch_failed.store(!healthy, Relaxed);
    }

    pub fn record_reload(&self, what: Reloaded, worked: bool) {
        self.reload_failed[what as usize].store(!worked, Relaxed);
    }

    pub fn render(&self, tls: &TlsSet, ready: bool) -> String {
        let mut page = Page::default();
        let refusals = || Reason::ALL.iter().map(|reason| (reason, self.refusals[*reason as usize].get()));
        let total =
            |ours| refusals().filter(|(it, _)| (it.status() >= 500) == ours).map(|(_, count)| count).sum::<u64>();

        page.family("node_authorizer_counter", "counter", "Requests to join that were allowed or denied.");
        page.labelled("action", "allowed", &self.allowed.get());
        page.labelled("action", "denied", &total(false));
        page.family("node_authorizer_error_counter", "counter", "Requests to join that were answered with 503.");
        page.sample("", &total(true));
        page.family("node_authorizer_refusals_total", "counter", "Requests to join that got no token, by reason.");
        refusals().for_each(|(reason, count)| page.labelled("reason", reason.code(), &count));
        page.family("node_authorizer_csrs_total", "counter", "Certificate requests that this replica decided.");
        page.labelled("outcome", "approved", &self.approved.get());
        page.labelled("outcome", "denied", &self.denied.get());
        page.family("node_authorizer_failed_handshakes_total", "counter", "TLS handshakes that failed.");
        page.sample("", &self.failed_handshakes.get());

        for (name, help, summary) in [
            ("node_request_latency_seconds", "Time from a request to join to its answer.", &self.request_latency),
            ("node_authorizer_latency_seconds", "Time to check a proof.", &self.authorizer_latency),
            ("token_latency_seconds", "Time to create a bootstrap token.", &self.token_latency),
        ] {
            page.family(name, "summary", help);
            page.sample("_sum", &(summary.microseconds.load(Relaxed) as f64 / 1e6));
            page.sample("_count", &summary.count.get());
        }

        page.family("node_authorizer_ready", "gauge", "Whether the server can issue tokens.");
        page.sample("", &u8::from(ready));
        page.family("node_authorizer_watch_failed", "gauge", "Whether the last watch of CSRs ended in an error.");
        page.sample("", &u8::from(self.watch_failed.load(Relaxed)));
        page.family(
            "node_authorizer_reload_failed",
            "gauge",
            "Whether changed files were refused and older ones are in use.",
        );
        for what in Reloaded::ALL {
            page.labelled("config", what.label(), &u8::from(self.reload_failed[what as usize].load(Relaxed)));
        }
        page.family(
            "node_authorizer_certificate_expiry_timestamp_seconds",
            "gauge",
            "When a certificate in use expires.",
        );
        page.labelled("certificate", "serving", &unix_seconds(tls.expires));
        if let Some(expires) = tls.client_ca_expires {
            page.labelled("certificate", "client-ca", &unix_seconds(expires));
        }
        self.render_process(&mut page);
        page.text
    }

    fn render_process(&self, page: &mut Page) {
        let statm = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
        let page_size = sysconf(SysconfVar::PAGE_SIZE).ok().flatten();
        let memory = |field| Some(statm.split(' ').nth(field)?.parse::<f64>().ok()? * page_size? as f64);
        let cpu = ClockId::CLOCK_PROCESS_CPUTIME_ID.now().ok().map(|time| Duration::from(time).as_secs_f64());
        let open_files = std::fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64);
        let max_files = getrlimit(Resource::RLIMIT_NOFILE).ok().map(|(soft, _)| soft as f64);
        let started = Some(unix_seconds(self.started.0) as f64);
        for (name, kind, help, value) in [
            ("process_cpu_seconds_total", "counter", "User and system CPU time.", cpu),
            ("process_resident_memory_bytes", "gauge", "Resident memory.", memory(1)),
            ("process_virtual_memory_bytes", "gauge", "Virtual memory.", memory(0)),
            ("process_open_fds", "gauge", "Open file descriptors.", open_files),
            ("process_max_fds", "gauge", "The limit on file descriptors.", max_files),
            ("process_start_time_seconds", "gauge", "When the server started.", started),
        ] {
            if let Some(value) = value {
                page.family(name, kind, help);
                page.sample("", &value);
            }
        }
    }
}

#[derive(Default)]
struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        let _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }

    fn sample(&mut self, suffix: &str, value: &dyn Display) {
        let _ = writeln!(self.text, "{}{suffix} {value}", self.family);
    }

    fn labelled(&mut self, label: &str, label_value: &str, value: &dyn Display) {
        self.sample(&format!("{{{label}=\"{label_value}\"}}"), value);
    }
}
