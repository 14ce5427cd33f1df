//! Overload, faults and upgrades.

mod api_errors;
mod listener;
