//! Talking to our servers: one connection to one address, and a round over all of them.

mod connection;
mod round;

pub use connection::{Cause, Granted, LONGEST_PROOF, TokenRequest};
pub use round::{EarlierRounds, NoServerAgreed, Outcome, Servers, conclude};
