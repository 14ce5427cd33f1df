//! Sockets, TLS sessions, HTTP and their limits. It knows a [`Handler`], and nothing of joins.

mod answers;
mod connection;
mod flood_log;
mod handler;
pub mod http;
mod listener;
mod room;
mod session;
mod socket;
mod stop;

pub use answers::Answerer;
pub use connection::WORKER_SLACK;
pub use handler::{Handler, Peer, Step};
pub use listener::Listener;
pub use socket::bind;
pub use stop::Stop;
