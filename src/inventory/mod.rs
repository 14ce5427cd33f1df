//! The `--machines` file: who is enrolled under which name, who is banned, and which labels and taints a node gets.
//!
//! `rows` cuts the text into words, `statement` says what a row means, and [`Machines`] keeps the result for look-up.

mod enrolments;
mod machines;
mod node_rules;
mod pattern;
mod property;
mod rows;
mod statement;
mod text_pool;

pub use enrolments::Enrolled;
pub use machines::{BadLine, Machines, read_text};
pub use property::Taint;
pub use statement::{Enrolment, IdentityCheck, enrolments};

#[cfg(test)]
mod tests;
