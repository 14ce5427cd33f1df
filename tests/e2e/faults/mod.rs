//! Overload, faults and upgrades.

mod api_errors;
mod crowding;
mod listener;
mod silent_connections;
mod unread_log;
mod upgrade;
