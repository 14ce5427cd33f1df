//! Looking names up without waiting for the answer, and remembering what was found.

use std::collections::BTreeMap;
use std::io::{self, PipeReader};
use std::net::{IpAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use crate::base::sync::{lock, spawn};
use crate::base::time::Deadline;

/// glibc waits five seconds for each silent name server, and a join needs the same name twice in a row.
const REMEMBER_FOR: Duration = Duration::from_secs(30);
const MAX_ADDRESSES: usize = 16;

/// By host name, for the whole process.
static ANSWERS: Mutex<BTreeMap<String, Answer>> = Mutex::new(BTreeMap::new());

struct Answer {
    addresses: Vec<IpAddr>,
    good_until: Deadline,
}

/// A look-up under way. `getaddrinfo` has no time limit, so it runs on a thread that we can walk away from.
pub struct Lookup {
    host: String,
    answer: mpsc::Receiver<io::Result<Vec<IpAddr>>>,
    /// The thread closes the other end once it has sent the answer, which `poll` can wait for.
    finished: PipeReader,
}

/// The addresses of a host, if they are known without asking.
pub fn known_addresses(host: &str) -> Option<Vec<IpAddr>> {
    if let Ok(address) = host.parse() {
        return Some(vec![address]);
    }
    let mut answers = lock(&ANSWERS);
    answers.retain(|_, answer| !answer.good_until.passed());
    answers.get(host).map(|answer| answer.addresses.clone())
}

/// Call this when none of a host's addresses answers, because the name may have moved.
pub fn forget(host: &str) {
    lock(&ANSWERS).remove(host);
}

impl Lookup {
    pub fn start(host: &str) -> Result<Self> {
        let (finished, closed_when_finished) = io::pipe().context("cannot start a DNS look-up")?;
        let (sender, answer) = mpsc::sync_channel(1);
        let name = host.to_owned();
        let look_up = move || {
            let _ = sender.send(resolve_and_remember(name));
            drop(closed_when_finished);
        };
        spawn("resolver", Box::new(look_up))?;
        Ok(Self { host: host.to_owned(), answer, finished })
    }

    /// Becomes readable when the look-up has finished.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.finished.as_fd()
    }

    /// Never waits. A look-up that has not finished counts as failed.
    pub fn result(self) -> Result<Vec<IpAddr>> {
        let cause = match self.answer.try_recv() {
            Ok(Ok(addresses)) => return Ok(addresses),
            Ok(Err(error)) => error.to_string(),
            Err(_) => "DNS did not answer in time".to_owned(),
        };
        Err(anyhow!("cannot resolve {}: {cause}{}", self.host, advice_for(&self.host)))
    }
}

/// An answer is remembered even if its asker has given up, so that the next attempt has it.
fn resolve_and_remember(host: String) -> io::Result<Vec<IpAddr>> {
    let found = (host.as_str(), 0).to_socket_addrs()?;
    let addresses: Vec<_> = found.take(MAX_ADDRESSES).map(|address| address.ip()).collect();
    if addresses.is_empty() {
        return Err(io::Error::other("it has no address"));
    }
    let answer = Answer { addresses: addresses.clone(), good_until: Deadline::after(REMEMBER_FOR) };
    lock(&ANSWERS).insert(host, answer);
    Ok(addresses)
}

/// A static binary loads no NSS module, so a name that `ping` finds by mDNS is unknown to it.
fn advice_for(host: &str) -> &'static str {
    if host.trim_end_matches('.').ends_with(".local") {
        "; mDNS is not used, so put the name into DNS or /etc/hosts, or give an address"
    } else {
        ""
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_under_local_gets_the_advice_on_mdns() {
        for (host, is_advised) in [("pi.local", true), ("pi.local.", true), ("a.notlocal", false), ("local.a", false)] {
            assert_eq!(advice_for(host).contains("mDNS"), is_advised, "{host}");
        }
    }
}
