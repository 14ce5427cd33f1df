//! Outgoing HTTP: how every agent is built, and how calls are retried.

mod http;
mod proxy;
mod resolver;
mod url;

pub use http::{Call, Http, Reply, Route, TimedOut, TooLarge, Trust};
pub use proxy::ProxyRules;
pub use resolver::{confine_name_service, resolve};
pub use url::{BaseUrl, encode, form};
