//! Small pieces that every layer uses.

pub mod agenda;
pub mod failure;
pub mod files;
pub mod glibc;
pub mod logging;
pub mod random;
pub mod retry;
pub mod secret;
pub mod sync;
pub mod text;
pub mod time;
pub mod watchdog;
