//! Naming a machine that is known only by its key.

use super::machine::Machine;
use crate::inventory::Machines;
use crate::protocol::{Identity, Reason, Refusal};

/// Call this only once the machine has proved that it holds the key, because a refusal puts it on the list from which
/// operators enrol. A machine that is both enrolled and banned passes here, and the rules of admission refuse it.
pub fn enrolled_machine(identity: Identity, machines: &Machines) -> Result<Machine, Refusal> {
    let refusal = match machines.enrolled(&identity) {
        Some(enrolled) => return Ok(Machine::owning_name(identity, enrolled.name)),
        None if machines.bans_identity(&identity) => {
            Reason::Banned.because(format!("the machine {identity} is banned"))
        }
        None => Reason::NotEnrolled.because(format!("{identity} is not enrolled")),
    };
    Err(refusal.of(&identity))
}
