//! Following a collection: list it in pages, then watch it from that version.

use std::io::{BufReader, Read};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use log::{debug, info, warn};

use super::Api;
use super::objects::Object;
use super::stream::{Line, Notice, read_page};
use crate::base::time::{Backoff, Deadline};
use crate::net::{Reply, encode};

const PAGE_SIZE: usize = 200;
/// The API server ends each watch after this long, so one that stays silent for longer is dead.
const WATCH_FOR: Duration = Duration::from_secs(20);
const SILENCE: Duration = Duration::from_secs(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// After etcd is restored, a watch from our version looks healthy and shows nothing. So we list
/// again after every failure, and this often in case there was none.
const LIST_EVERY: Duration = Duration::from_secs(300);

pub enum Event<T> {
    /// All that exists follows as `Present`, up to `Listed`. A routine list should hold no news.
    Listing {
        routine: bool,
    },
    Listed,
    Present(T),
    Gone(T),
}

pub struct Watch {
    /// A path with a query.
    collection: String,
    version: Option<String>,
    next_list: Deadline,
    backoff: Backoff,
    retry_after: Duration,
    failing: bool,
}

impl Watch {
    pub fn new(collection: String) -> Self {
        Self {
            collection,
            version: None,
            next_list: Deadline::after(LIST_EVERY),
            backoff: Backoff::up_to(LONGEST_PAUSE),
            retry_after: Duration::ZERO,
            failing: false,
        }
    }

    /// Delivers events until the API server ends the watch, and returns whether all went well. Call it in a loop.
    pub fn follow<T: Object>(&mut self, api: &Api, deliver: &mut dyn FnMut(Event<T>)) -> bool {
        let started = Instant::now();
        let version = match self.version.take() {
            Some(version) if !self.next_list.passed() => Ok(version),
            known => self.list(api, known.is_some(), deliver),
        };
        let outcome = version.and_then(|version| self.watch(api, version, deliver));
        match (&outcome, std::mem::replace(&mut self.failing, outcome.is_err())) {
            (Err(error), false) => warn!("cannot watch {}, and will keep trying: {error:#}", self.collection),
            (Ok(_), true) => info!("watching {} again", self.collection),
            _ => {}
        }
        self.version = outcome.ok().flatten();
        if started.elapsed() > LONGEST_PAUSE {
            self.backoff = Backoff::up_to(LONGEST_PAUSE);
        } else {
            thread::sleep(self.backoff.next_pause_from(std::mem::take(&mut self.retry_after).min(SILENCE)));
        }
        !self.failing
    }

    fn list<T: Object>(&mut self, api: &Api, routine: bool, deliver: &mut dyn FnMut(Event<T>)) -> Result<String> {
        deliver(Event::Listing { routine });
        let mut next = String::new();
        loop {
            let body = self.open(api, &format!("limit={PAGE_SIZE}&continue={}", encode(&next)))?;
            let position = read_page(body, &mut |item| deliver(Event::Present(item)))?;
            next = position.r#continue;
            if next.is_empty() {
                debug!("listed {}", self.collection);
                deliver(Event::Listed);
                self.next_list = Deadline::after(LIST_EVERY);
                return Ok(position.resource_version);
            }
        }
    }

    /// The version to go on from, unless it has expired.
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
        for line in serde_json::Deserializer::from_reader(self.open(api, &query)?).into_iter::<Line<T>>() {
            let line = line?;
            if let Line::Present(object) | Line::Gone(object) = &line {
                version.clone_from(&object.metadata().resource_version);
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

    fn open(&mut self, api: &Api, query: &str) -> Result<BufReader<impl Read + use<>>> {
        let path = format!("{}&{query}", self.collection);
        let opened = api.call("GET", &path).stream(Deadline::after(SILENCE * 4), SILENCE)?;
        opened.map(BufReader::new).map_err(|reply: Reply| {
            self.retry_after = reply.retry_after();
            anyhow!("status {}: {}", reply.status, reply.complaint())
        })
    }
}
