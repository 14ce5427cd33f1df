//! Sockets, TLS sessions, HTTP and their limits. It knows a [`Handler`], and nothing of joins.

mod connection;
mod handler;
mod handshake_log;
pub mod http;
mod listener;
mod session;
mod socket;
mod stop;
mod workers;

pub use handler::{Handler, HangUp, Job, Peer, Service, Step};
pub use listener::Listener;
pub use socket::bind;
pub use stop::Stop;
pub use workers::Workers;
