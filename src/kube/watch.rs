//! Following a collection: list it in pages, then watch it from that version.

use std::io::{BufRead, BufReader, Read};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use log::{debug, info, warn};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Api;
use super::api::MAX_OBJECT_BYTES;
use crate::base::text::from_json;
use crate::base::time::{Backoff, Deadline};
use crate::net::{Reply, encode};

const PAGE_SIZE: usize = 200;
/// The API server ends each watch after this long, so one that stays silent for longer is dead.
const WATCH_FOR: Duration = Duration::from_secs(20);
const SILENCE: Duration = Duration::from_secs(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub enum Event<T> {
    /// All that exists follows as `Present`, up to `Listed`.
    Listing,
    Listed,
    Present(T),
    Gone(T),
}

pub struct Watch {
    /// A path with a query.
    collection: String,
    version: Option<String>,
    backoff: Backoff,
    retry_after: Duration,
    failing: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Position {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: Position,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct Versioned {
    metadata: Position,
}

#[derive(Deserialize)]
struct Line<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

impl Watch {
    pub fn new(collection: String) -> Self {
        let backoff = Backoff::up_to(LONGEST_PAUSE);
        Self { collection, version: None, backoff, retry_after: Duration::ZERO, failing: false }
    }

    /// Delivers events until the API server ends the watch. Call it in a loop: it pauses after a
    /// failure, and lists again when its version has expired. Returns whether all went well.
    pub fn follow<T: DeserializeOwned>(&mut self, api: &Api, deliver: &mut dyn FnMut(Event<T>)) -> bool {
        let started = Instant::now();
        let outcome = self.list_if_needed(api, deliver).and_then(|()| self.watch(api, deliver));
        if let Err(error) = &outcome
            && !std::mem::replace(&mut self.failing, true)
        {
            warn!("cannot watch {}, and will keep trying: {error:#}", self.collection);
        }
        if started.elapsed() > LONGEST_PAUSE {
            self.backoff = Backoff::up_to(LONGEST_PAUSE);
        } else {
            thread::sleep(self.backoff.next_pause_from(std::mem::take(&mut self.retry_after).min(SILENCE)));
        }
        outcome.is_ok()
    }

    fn list_if_needed<T: DeserializeOwned>(&mut self, api: &Api, deliver: &mut dyn FnMut(Event<T>)) -> Result<()> {
        if self.version.is_some() {
            return Ok(());
        }
        deliver(Event::Listing);
        let mut next = String::new();
        loop {
            let path = format!("{}&limit={PAGE_SIZE}&continue={}", self.collection, encode(&next));
            let body = self.open(api, &path)?;
            let page: Page<T> = serde_json::from_reader(body)?;
            page.items.into_iter().flatten().for_each(|item| deliver(Event::Present(item)));
            next = page.metadata.r#continue;
            if next.is_empty() {
                self.version = Some(page.metadata.resource_version);
                deliver(Event::Listed);
                return Ok(());
            }
        }
    }

    fn watch<T: DeserializeOwned>(&mut self, api: &Api, deliver: &mut dyn FnMut(Event<T>)) -> Result<()> {
        let path = format!(
            "{}&watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={}",
            self.collection,
            WATCH_FOR.as_secs(),
            encode(self.version.as_deref().unwrap_or_default())
        );
        let mut body = self.open(api, &path)?;
        if std::mem::take(&mut self.failing) {
            info!("watching {} again", self.collection);
        }
        let mut line = Vec::new();
        loop {
            line.clear();
            if body.by_ref().take(MAX_OBJECT_BYTES).read_until(b'\n', &mut line)? == 0 {
                return Ok(());
            }
            ensure!(line.ends_with(b"\n"), "an event was cut short");
            // After an event that cannot be used, only a new list says what was missed.
            self.version = None;
            let Line { kind, object } = serde_json::from_slice(&line)?;
            let object = object.get().as_bytes();
            match kind {
                "ADDED" | "MODIFIED" => deliver(Event::Present(from_json(object)?)),
                "DELETED" => deliver(Event::Gone(from_json(object)?)),
                "BOOKMARK" => {}
                _ => match from_json::<Value>(object)? {
                    status if status["code"] == 410 => {
                        debug!("the watch of {} has expired, so it is listed again", self.collection);
                        return Ok(());
                    }
                    status => bail!("{}", status["message"]),
                },
            }
            self.version = Some(from_json::<Versioned>(object)?.metadata.resource_version);
        }
    }

    fn open(&mut self, api: &Api, path: &str) -> Result<impl BufRead + use<>> {
        let opened = api.call("GET", path).stream(Deadline::after(SILENCE * 4), SILENCE)?;
        opened.map(BufReader::new).map_err(|reply: Reply| {
            self.retry_after = reply.retry_after();
            // Too old, or from the future of an etcd that was restored.
            if matches!(reply.status, 410 | 504) {
                self.version = None;
            }
            anyhow!("status {}: {}", reply.status, reply.complaint())
        })
    }
}
