//! Following a collection: list it in pages, then watch it from that version.

use std::io::{BufReader, Read};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use log::{debug, info, warn};

use super::api::{Api, JSON, REPEATS};
use super::objects::Object;
use super::stream::{Line, Notice, read_page};
use crate::base::time::{Backoff, Deadline};
use crate::net::encode;

const PAGE_SIZE: usize = 400;
/// The API server ends each watch after this long, so one that stays silent for longer is dead.
const WATCH_FOR: Duration = Duration::from_secs(10);
const WATCH_SILENCE: Duration = Duration::from_secs(13);
const PAGE_TIMEOUT: Duration = Duration::from_secs(100);
/// Asks for objects without their spec and status, which for a Node are most of its size.
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";
const METADATA_EVENT: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// After etcd is restored, a watch from our version looks healthy and shows nothing. So we list
/// again after every failure, and this often in case there was none.
const LIST_EVERY: Duration = Duration::from_secs(300);

pub enum Event<T> {
    /// Everything that exists follows as `Present`, up to `Listed`.
    Listing,
    Listed,
    Present(T),
    Gone(T),
}

pub struct Watch {
    /// A path that ends in `?` or `&`, so that more of a query can follow.
    collection: String,
    metadata_only: bool,
    version: Option<String>,
    next_list: Deadline,
    backoff: Backoff,
    retry_after: Duration,
    failing: bool,
}

impl Watch {
    /// `selector` is a name such as `fieldSelector`, and its value.
    pub fn new(path: &str, selector: Option<(&str, &str)>) -> Self {
        let query = selector.map(|(name, value)| format!("{name}={}&", encode(value)));
        Self {
            collection: format!("{path}?{}", query.unwrap_or_default()),
            metadata_only: false,
            version: None,
            next_list: Deadline::after(LIST_EVERY),
            backoff: Backoff::up_to(LONGEST_PAUSE),
            retry_after: Duration::ZERO,
            failing: false,
        }
    }

    pub fn metadata_only(self, metadata_only: bool) -> Self {
        Self { metadata_only, ..self }
    }

    /// Makes the next [`Self::follow`] begin with a list.
    pub fn start_over(&mut self) {
        self.version = None;
    }

    /// Delivers events until the API server ends the watch, and returns whether all went well. Call it in a loop.
    pub fn follow<T: Object>(&mut self, api: &Api, deliver: &mut dyn FnMut(Event<T>)) -> bool {
        let started = Instant::now();
        let version = match self.version.take() {
            Some(version) if !self.next_list.passed() => Ok(version),
            _ => self.list(api, deliver),
        };
        let outcome = version.and_then(|version| self.watch(api, version, deliver));
        match (&outcome, std::mem::replace(&mut self.failing, outcome.is_err())) {
            (Err(error), false) => warn!("cannot watch {}, and will keep trying: {error:#}", self.subject()),
            (Ok(_), true) => info!("watching {} again", self.subject()),
            _ => {}
        }
        self.version = outcome.ok().flatten();
        if started.elapsed() > LONGEST_PAUSE {
            self.backoff = Backoff::up_to(LONGEST_PAUSE);
        } else {
            thread::sleep(self.backoff.next_pause_from(std::mem::take(&mut self.retry_after).min(WATCH_SILENCE)));
        }
        !self.failing
    }

    fn list<T: Object>(&mut self, api: &Api, deliver: &mut dyn FnMut(Event<T>)) -> Result<String> {
        deliver(Event::Listing);
        let mut next = String::new();
        loop {
            let body = self.open(api, METADATA_LIST, &format!("limit={PAGE_SIZE}&continue={}", encode(&next)))?;
            let position = read_page(body, &mut |item| deliver(Event::Present(item)))?;
            next = position.r#continue;
            if next.is_empty() {
                debug!("listed {}", self.subject());
                deliver(Event::Listed);
                self.next_list = Deadline::after(LIST_EVERY);
                return Ok(position.resource_version);
            }
        }
    }

    /// Returns the version to go on from, or `None` if that has expired.
    fn watch<T: Object>(
        &mut self,
        api: &Api,
        mut version: String,
        deliver: &mut dyn FnMut(Event<T>),
    ) -> Result<Option<String>> {
        let seconds = WATCH_FOR.as_secs();
        let query = format!(
            "watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}",
            encode(&version)
        );
        for line in
            serde_json::Deserializer::from_reader(self.open(api, METADATA_EVENT, &query)?).into_iter::<Line<T>>()
        {
            let line = line?;
            if let Line::Present(object) | Line::Gone(object) = &line {
                object.resource_version().clone_into(&mut version);
            }
            match line {
                Line::Present(object) => deliver(Event::Present(object)),
                Line::Gone(object) => deliver(Event::Gone(object)),
                Line::Notice(Notice { code: 0, metadata, .. }) => version = metadata.resource_version,
                Line::Notice(Notice { code: 410, .. }) => return Ok(None),
                Line::Notice(Notice { code, message, .. }) => bail!("status {code}: {message}"),
            }
        }
        Ok(Some(version))
    }

    fn open(&mut self, api: &Api, as_metadata: &str, query: &str) -> Result<BufReader<impl Read + use<>>> {
        let path = format!("{}{query}", self.collection);
        let call = api.call_accepting(if self.metadata_only { as_metadata } else { JSON }, "GET", &path);
        let mut repeats = 0;
        loop {
            match call.stream(Deadline::after(PAGE_TIMEOUT), WATCH_SILENCE)? {
                Ok(body) => return Ok(BufReader::new(body)),
                // One failed page must not make a long list start again.
                Err(reply) if reply.status >= 500 && repeats < REPEATS => repeats += 1,
                Err(reply) => {
                    self.retry_after = reply.retry_after();
                    bail!("status {}: {}", reply.status, reply.complaint());
                }
            }
            thread::sleep(Duration::from_millis(100));
        }
    }

    fn subject(&self) -> &str {
        self.collection.trim_end_matches(['?', '&'])
    }
}
