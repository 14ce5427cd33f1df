//! Outgoing HTTP: how connections are made and kept, and how calls are retried.

mod dialler;
mod fault;
mod http;
mod pool;
mod proxy;
mod reply;
mod resolver;
mod tcp;
mod tls;
mod url;

pub use dialler::{Dialled, Dialler};
pub use fault::{HandshakeFailed, TimedOut, TooLarge};
pub use http::{Call, Http, Route};
pub use proxy::ProxyRules;
pub use reply::Reply;
pub use tls::Trust;
pub use url::{BaseUrl, encode, form};
