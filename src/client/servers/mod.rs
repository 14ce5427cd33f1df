//! Talking to the servers: one attempt at one address, and a round over all of them.

mod attempt;
mod round;

pub use attempt::{Cause, Granted, Target, ask_for_cluster, ask_for_token};
pub use round::{EarlierRounds, Outcome, conclude, round};
