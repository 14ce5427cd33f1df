//! The `--machines` file: who is enrolled under which name, who is banned, and which labels and taints a node gets.
//!
//! `rows` cuts the text into words, `statement` says what a row means, and [`Machines`] keeps the result for look-up.
//! `lines` keeps the file as it was written, for `install` to merge.

mod lines;
mod machines;
mod node_rules;
mod property;
mod rows;
mod statement;

pub use lines::{Line, Meaning, lines};
pub use machines::{BadLine, Enrolled, Machines, read_text};
pub use property::{Taint, check_key_and_value};
pub use rows::is_key_hash;
pub use statement::{Enrolment, IdentityCheck, enrolments};

#[cfg(test)]
mod tests;
