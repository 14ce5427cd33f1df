//! The benchmark that `tests/bench` runs. Every ratio is taken side by side in one run.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[path = "../e2e/support/mod.rs"]
mod support;

mod clouds;
mod commands;
mod kubeadm;
mod load;
mod measure;
mod peer;
mod storm;

const SECTIONS: &[(&str, fn())] = &[
    ("client", commands::client),
    ("sources", clouds::run),
    ("kubeadm", kubeadm::run),
    ("commands", commands::others),
    ("load", load::tokens),
    ("stalls", load::stalls),
    ("storm", storm::whole_joins),
];

fn main() {
    let chosen: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    for word in &chosen {
        assert!(SECTIONS.iter().any(|(name, _)| name == word), "no section named {word}");
    }
    support::allow_many_sockets();
    for (name, path) in [("ours", Some(support::binary_path())), ("peer", peer::path())] {
        path.inspect(|path| println!("binary, {name}: {} bytes", path.metadata().unwrap().len()));
    }
    for (name, run) in SECTIONS.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|word| word == name)) {
        println!("\n== {name}");
        run();
    }
}
