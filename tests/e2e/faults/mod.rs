//! Overload, faults and upgrades.

mod api_errors;
mod backlog;
mod crowding;
mod listener;
mod reloads;
mod silent_connections;
mod stuck_threads;
mod unread_log;
mod upgrade;
