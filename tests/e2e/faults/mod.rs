//! Overload, faults and upgrades.

mod listener;
