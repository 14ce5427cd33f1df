//! Sockets, TLS sessions, HTTP and their limits. It knows a [`Handler`], and nothing of joins.

mod connection;
mod flood_log;
mod handler;
pub mod http;
mod listener;
mod room;
mod session;
mod socket;
mod stop;
mod workers;

pub use handler::{Handler, HangUp, Job, Peer, Service, Step};
pub use listener::Listener;
pub use socket::bind;
pub use stop::Stop;
pub use workers::Workers;
