//! Seeded property tests of every parser and of the approver. `PROPERTY_SEED` picks other inputs.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

#[macro_use]
#[path = "../e2e/support/mod.rs"]
mod support;

#[allow(dead_code)]
#[path = "../e2e/gcp/cloud.rs"]
mod gcp;

mod approver;
mod invariants;
mod parsers;

use fastrand::Rng;

fn rng() -> Rng {
    Rng::with_seed(std::env::var("PROPERTY_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

/// One to three small edits.
fn mutate(rng: &mut Rng, original: &[u8]) -> Vec<u8> {
    const TELLING: &[u8] = b"\0\x01\x7f\x80\x81\x84\xff\r\n\t :./-%#\"{[0A";
    let mut bytes = original.to_vec();
    for _ in 0..rng.usize(1..4) {
        let start = rng.usize(..=bytes.len());
        let end = bytes.len().min(start + rng.usize(..12));
        match rng.u8(..7) {
            0 => bytes.truncate(start),
            1 => drop(bytes.drain(start..end)),
            2 => drop(bytes.splice(start..start, bytes[start..end].repeat(rng.usize(1..40)))),
            3 => bytes.insert(start, TELLING[rng.usize(..TELLING.len())]),
            _ if start == bytes.len() => {}
            4 => bytes[start] = TELLING[rng.usize(..TELLING.len())],
            _ => bytes[start] ^= 1 << rng.u8(..8),
        }
    }
    bytes
}
