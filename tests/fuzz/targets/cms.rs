#![no_main]

#[allow(dead_code)]
#[path = "../../properties/invariants.rs"]
mod invariants;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    invariants::cms(input);
});
