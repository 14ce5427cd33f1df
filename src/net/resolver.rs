//! Name resolution with a deadline.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;

use super::BaseUrl;
use crate::base::sync::{lock, spawn};
use crate::base::time::Deadline;

/// Answers are remembered, because ureq resolves before every request, even one that reuses a connection.
const REMEMBER_FOR: Duration = Duration::from_secs(5);
const LONGEST_LOOKUP: Duration = Duration::from_secs(30);
/// ureq has room for no more.
const MAX_ADDRESSES: usize = 16;

pub fn resolve(url: &BaseUrl, deadline: Deadline) -> Result<Vec<SocketAddr>> {
    if let Some(ip) = url.ip() {
        return Ok(vec![SocketAddr::new(ip, url.port())]);
    }
    // getaddrinfo has no time limit of its own, so it runs on a thread that we can walk away from.
    let (sender, receiver) = mpsc::sync_channel(1);
    let target = (url.host.clone(), url.port());
    spawn("resolver", Box::new(move || drop(sender.send(target.to_socket_addrs()))))?;
    let answer = receiver.recv_timeout(deadline.left()).map_err(|_| anyhow!("DNS did not answer in time"));
    let found = answer.and_then(|found| Ok(found?)).with_context(|| format!("cannot resolve {}", url.host))?;
    Ok(found.take(MAX_ADDRESSES).collect())
}

/// A resolver for ureq that ignores the request's URL, because each pool connects to one place only.
#[derive(Debug)]
pub(super) struct Dial {
    target: BaseUrl,
    remembered: Mutex<Option<(Deadline, Vec<SocketAddr>)>>,
}

impl Dial {
    pub fn to(target: BaseUrl) -> Self {
        Self { target, remembered: Mutex::new(None) }
    }
}

impl Resolver for Dial {
    fn resolve(&self, _: &Uri, _: &Config, timeout: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let remembered = lock(&self.remembered).clone().filter(|(until, _)| !until.passed());
        let addresses = match remembered {
            Some((_, addresses)) => addresses,
            None => {
                let found = resolve(&self.target, Deadline::after(LONGEST_LOOKUP.min(*timeout.after)))
                    .map_err(|error| ureq::Error::Other(format!("{error:#}").into()))?;
                *lock(&self.remembered) = Some((Deadline::after(REMEMBER_FOR), found.clone()));
                found
            }
        };
        let mut resolved = self.empty();
        addresses.into_iter().for_each(|address| resolved.push(address));
        Ok(resolved)
    }
}
