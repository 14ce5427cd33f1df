//! The benchmark that `tests/bench` runs. Every ratio is taken side by side in one run.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[path = "../e2e/support/mod.rs"]
mod support;

mod bans;
mod check_in;
mod clouds;
mod commands;
mod enrol;
mod faults;
mod kubeadm;
mod latency;
mod load;
mod measure;
mod nodes;
mod peer;
mod progress;
mod soak;
mod storm;

const SECTIONS: &[(&str, fn())] = &[
    ("client", commands::client),
    ("sources", clouds::run),
    ("kubeadm", kubeadm::run),
    ("links", kubeadm::over_links),
    ("check-in", check_in::run),
    ("commands", commands::others),
    ("load", load::tokens),
    ("afar", load::tokens_from_afar),
    ("stalls", load::stalls),
    ("storm", storm::whole_joins),
    ("enrol", enrol::run),
    ("limited", storm::under_the_cpu_limit),
    ("soak", soak::run),
    ("latency", latency::speed),
    ("backlog", latency::backlog),
    ("faults", faults::run),
    ("bans", bans::run),
    ("nodes", nodes::run),
];

fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    for word in &chosen {
        assert!(SECTIONS.iter().any(|(name, _)| name == word), "no section named {word}");
    }
    support::allow_many_sockets();
    for (name, path) in [("ours", support::binary_path())].into_iter().chain(peer::path().map(|path| ("peer", path))) {
        println!("binary, {name}: {} bytes", path.metadata().unwrap().len());
    }
    for (name, run) in SECTIONS.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|word| word == name)) {
        println!("\n== {name}");
        let started = std::time::Instant::now();
        run();
        println!("({:.0?})", started.elapsed());
    }
}
