//! The promises, over random histories on a real control plane with one to three servers.
//!
//! `steps` makes a history from a seed, `world` plays it, `model` keeps what should be true meanwhile, and `checks`
//! compares the two. A seed fixes the steps but not their timing, so a failure may need several runs to come back.
//!
//! `HISTORY_SEEDS=3,10..20` plays those seeds, and `HISTORY_DURATION=1h` plays new ones for that long.
//! `HISTORY_LANES` is how many histories run at once; the default is 4. `HISTORY_VERBOSE=1`, with `--nocapture`,
//! also shows the steps of those that pass.

mod administrator;
mod checks;
mod file;
mod mischief;
mod model;
mod servers;
mod steps;
mod world;

use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Instant;

use self::steps::{FIXED_SEEDS, History};
use self::world::World;
use crate::support::*;

type Seeds = Box<dyn Iterator<Item = u64> + Send>;

#[test]
#[ignore = "needs tests/run"]
fn the_promises_hold() {
    play_all(chosen_seeds().unwrap_or(Box::new(FIXED_SEEDS.into_iter())));
}

#[test]
#[ignore = "needs tests/run"]
fn slow_the_promises_hold_for_more_seeds() {
    play_all(Box::new(1..=28));
}

fn chosen_seeds() -> Option<Seeds> {
    if let Ok(duration) = std::env::var("HISTORY_DURATION") {
        let end = Instant::now() + humantime::parse_duration(&duration).expect("HISTORY_DURATION");
        return Some(Box::new(std::iter::from_fn(move || (Instant::now() < end).then(|| fastrand::u32(..).into()))));
    }
    let number = |text: &str| text.trim().parse::<u64>().expect("HISTORY_SEEDS");
    let range = |item: &str| match item.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(item)..number(item) + 1,
    };
    let seeds: Vec<_> = std::env::var("HISTORY_SEEDS").ok()?.split(',').flat_map(range).collect();
    Some(Box::new(seeds.into_iter()))
}

#[derive(Default)]
struct Tally {
    histories: usize,
    steps: usize,
    failed_seeds: Vec<u64>,
}

/// A failure does not stop the other seeds, because one long run should show all that it can.
fn play_all(seeds: Seeds) {
    need!(Cluster::available().and(isolated()));
    let lanes = std::env::var("HISTORY_LANES").map_or(4, |lanes| lanes.parse().expect("HISTORY_LANES"));
    let (seeds, tally) = (Mutex::new(seeds), Mutex::new(Tally::default()));
    let started = Instant::now();
    let lane = || {
        for seed in std::iter::from_fn(|| seeds.lock().unwrap().next()) {
            let mut journal = Journal::new();
            let history = History::of(seed);
            let has_passed = catch_unwind(AssertUnwindSafe(|| play(&history, &mut journal))).is_ok();
            if !has_passed || std::env::var_os("HISTORY_VERBOSE").is_some() {
                let verdict = if has_passed { "passed" } else { "failed" };
                eprintln!("HISTORY_SEEDS={seed} {verdict}, with {} servers, after:\n{}", history.servers, journal.text);
            }
            let mut tally = tally.lock().unwrap();
            tally.histories += 1;
            tally.steps += journal.steps;
            tally.failed_seeds.extend((!has_passed).then_some(seed));
        }
    };
    std::thread::scope(|scope| (0..lanes).for_each(|_| drop(scope.spawn(lane))));
    let seconds = started.elapsed().as_secs();
    let Tally { histories, steps, failed_seeds } = tally.into_inner().unwrap();
    // Straight to the stream, because the test harness hides what a passing test prints.
    let _ = writeln!(std::io::stderr(), "played {histories} histories with {steps} steps in {seconds} s");
    assert!(histories > 0 && failed_seeds.is_empty(), "these seeds failed: {failed_seeds:?}");
}

fn play(history: &History, journal: &mut Journal) {
    let mut world = World::new(history.servers);
    for step in &history.steps {
        journal.begin(&format!("{step:?}"));
        journal.steps += 1;
        world.play(step, journal);
        checks::always(&world);
    }
    journal.begin("the faults stop");
    checks::once_faults_stop(&mut world, journal);
}

/// What has happened so far, to print after a failure.
pub struct Journal {
    text: String,
    steps: usize,
}

impl Journal {
    fn new() -> Self {
        Self { text: String::new(), steps: 0 }
    }

    /// With the time as the servers' logs have it.
    fn begin(&mut self, what: &str) {
        self.text += &format!("{} {what}\n", humantime::format_rfc3339_millis(std::time::SystemTime::now()));
    }

    pub fn note(&mut self, text: &str) {
        text.lines().for_each(|line| self.text += &format!("    {line}\n"));
    }
}
