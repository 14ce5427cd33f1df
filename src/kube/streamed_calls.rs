//! The calls for objects that a node can write. Their replies are read as they arrive, whatever their size, and long
//! strings in them are cut.

use std::io::{self, BufReader};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::abridged::Abridged;
use super::api::{Api, JSON, MERGE_PATCH, REPEATS};
use super::objects::LONGEST_TEXT;
use super::status::{accepted, found};
use super::stream::read_page;
use crate::base::time::{Backoff, Deadline};
use crate::net::{Call, Reply, encode};

const PAGE_SIZE: usize = 400;
const PAGE_TIMEOUT: Duration = Duration::from_secs(100);
/// A reply that is silent for this long is dead, and a call is not repeated for longer than this.
pub(super) const LONGEST_SILENCE: Duration = Duration::from_secs(13);

pub(super) type Body = BufReader<Abridged>;

/// How much of an object to ask for.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Whole,
    /// Without the spec and the status, which are most of a Node.
    Metadata,
}

impl Part {
    pub(super) fn of_one(self) -> &'static str {
        if self == Self::Whole { JSON } else { "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1" }
    }

    fn of_list(self) -> &'static str {
        if self == Self::Whole { JSON } else { "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1" }
    }
}

impl Api {
    /// The object and the reply's head. `None` if the object does not exist.
    pub fn read<T: DeserializeOwned>(&self, path: &str, part: Part, deadline: Deadline) -> Result<Option<(T, Reply)>> {
        let read = || {
            let (reply, body) = open(&self.call_accepting(part.of_one(), "GET", path), LONGEST_TEXT, deadline)?;
            found(reply, path)?.map(|reply| anyhow::Ok((serde_json::from_reader(body)?, reply))).transpose()
        };
        read().with_context(|| format!("cannot read {path}"))
    }

    /// Delivers every object of a collection, whose path may have a query.
    pub fn list<T: DeserializeOwned>(&self, collection: &str, part: Part, deliver: &mut dyn FnMut(T)) -> Result<()> {
        let listed = self.list_pages(collection, part, LONGEST_TEXT, deliver);
        listed.map(drop).with_context(|| format!("cannot list {collection}"))
    }

    /// Returns the list's version.
    pub(super) fn list_pages<T: DeserializeOwned>(
        &self,
        collection: &str,
        part: Part,
        longest_text: usize,
        deliver: &mut dyn FnMut(T),
    ) -> Result<String> {
        let mut next = String::new();
        loop {
            let path = with_query(collection, &format!("limit={PAGE_SIZE}&continue={}", encode(&next)));
            let call = self.call_accepting(part.of_list(), "GET", &path);
            let (reply, body) = open(&call, longest_text, Deadline::after(PAGE_TIMEOUT))?;
            accepted(reply)?;
            let position = read_page(body, deliver)?;
            next = position.r#continue;
            if next.is_empty() {
                return Ok(position.resource_version);
            }
        }
    }

    /// Sends a merge patch that is safe to repeat. The patched object is left out of the reply.
    pub fn patch(&self, path: &str, patch: &Value, deadline: Deadline) -> Result<Reply> {
        let patch = patch.to_string();
        let call = self.call_accepting(Part::Metadata.of_one(), "PATCH", path).body(MERGE_PATCH, patch.as_bytes());
        let (reply, mut body) = open(&call, 0, deadline)?;
        // Only a connection that has been read to the end is used again.
        let _ = io::copy(&mut body, &mut io::sink());
        Ok(reply)
    }
}

pub(super) fn with_query(path: &str, query: &str) -> String {
    format!("{path}{}{query}", if path.contains('?') { '&' } else { '?' })
}

/// Waits out 429, and tries again a few times after a 5xx or no answer.
pub(super) fn open(call: &Call, longest_text: usize, deadline: Deadline) -> Result<(Reply, Body)> {
    let (mut backoff, give_up, mut repeats) =
        (Backoff::up_to(Duration::from_secs(2)), deadline.within(LONGEST_SILENCE), 0..REPEATS);
    loop {
        let outcome = call.stream(deadline, LONGEST_SILENCE);
        let reply = outcome.as_ref().ok().map(|(reply, _)| reply);
        let is_worth_repeating = match reply.map(|reply| reply.status) {
            Some(429) => true,
            None | Some(500..) => repeats.next().is_some(),
            Some(_) => false,
        };
        let asked_pause = reply.map(Reply::retry_after).unwrap_or_default();
        if !is_worth_repeating || !give_up.pause(backoff.next_pause_from(asked_pause)) {
            return outcome.map(|(reply, body)| (reply, BufReader::new(Abridged::new(body, longest_text))));
        }
    }
}
