//! Following a collection: list it in pages, then watch it from that version.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use log::{debug, info, warn};

use super::objects::Object;
use super::repeating::LONGEST_SILENCE;
use super::stream::{Line, Notice};
use super::streamed_calls::{Listing, Part, abridge, content_of, with_query};
use super::{Api, Rejected};
use crate::base::time::{Backoff, Deadline};
use crate::net::encode;

/// The API server ends each watch after this long, so one that stays silent for much longer is dead.
const WATCH_FOR: Duration = Duration::from_secs(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// After etcd is restored, a watch from our version looks healthy and shows nothing. So we list
/// again after every failure, and this often in case there was none.
const LIST_EVERY: Duration = Duration::from_secs(300);

pub enum Event<T> {
    /// Everything that exists follows as `Present`, up to `Listed`. An object may come twice, and the list may
    /// start again.
    Listing,
    Listed,
    Present(T),
    Gone(T),
    /// Nothing is known of what happens from now until the next list.
    Failed,
}

pub struct Watch {
    /// A path that may have a query.
    collection: String,
    part: Part,
    version: Option<String>,
    next_list: Deadline,
    backoff: Backoff,
    is_failing: bool,
}

impl Watch {
    pub fn new(collection: String, part: Part) -> Self {
        let (next_list, backoff) = (Deadline::after(LIST_EVERY), Backoff::up_to(LONGEST_PAUSE));
        Self { collection, part, version: None, next_list, backoff, is_failing: false }
    }

    /// Makes the next [`Self::follow`] begin with a list.
    pub fn start_over(&mut self) {
        self.version = None;
    }

    /// Delivers events until the API server ends the watch. Call it in a loop.
    pub fn follow<T: Object>(&mut self, api: &Api, deliver: &mut dyn FnMut(Event<T>)) {
        let started = Instant::now();
        let version = match self.version.take() {
            Some(version) if !self.next_list.passed() => Ok(version),
            _ => self.list(api, deliver),
        };
        match version.and_then(|version| self.watch(api, version, deliver)) {
            Ok(version) => self.version = version,
            Err(error) => {
                self.report(&error);
                deliver(Event::Failed);
            }
        }
        if started.elapsed() > LONGEST_PAUSE {
            self.backoff = Backoff::up_to(LONGEST_PAUSE);
        } else {
            thread::sleep(self.backoff.next_pause());
        }
    }

    fn report(&mut self, error: &anyhow::Error) {
        // The check of the server's rights reports a refusal, with its remedy.
        if !error.is::<Rejected>() && !std::mem::replace(&mut self.is_failing, true) {
            warn!("cannot watch {}, and will keep trying: {error:#}", self.collection);
        }
    }

    fn list<T: Object>(&mut self, api: &Api, deliver: &mut dyn FnMut(Event<T>)) -> Result<String> {
        let version = api.list_pages(&self.collection, self.part, T::LONGEST_TEXT, &mut |step| match step {
            Listing::PageStarts { is_first: true } => deliver(Event::Listing),
            Listing::Item(object) => deliver(Event::Present(object)),
            Listing::PageStarts { is_first: false } | Listing::PageIsComplete => {}
        })?;
        debug!("listed {}", self.collection);
        deliver(Event::Listed);
        self.next_list = Deadline::after(LIST_EVERY);
        Ok(version)
    }

    /// Returns the version to go on from, or `None` if that has expired.
    fn watch<T: Object>(
        &mut self,
        api: &Api,
        mut version: String,
        deliver: &mut dyn FnMut(Event<T>),
    ) -> Result<Option<String>> {
        let (seconds, start) = (WATCH_FOR.as_secs(), encode(&version).to_string());
        let query = format!("watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={start}");
        let (path, deadline) = (with_query(&self.collection, &query), Deadline::after(WATCH_FOR + LONGEST_SILENCE));
        let call = api.call_accepting(self.part.of_one(), "GET", &path);
        let body = content_of(api.repeat(&call, deadline, &mut |body| Ok(abridge(body, T::LONGEST_TEXT))).last?)?;
        if std::mem::take(&mut self.is_failing) {
            info!("watching {} again", self.collection);
        }
        for line in serde_json::Deserializer::from_reader(body).into_iter::<Line<T>>() {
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
}
