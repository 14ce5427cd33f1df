//! Reading objects that a node can write. The replies are read as they arrive, whatever their size, and long strings
//! and deep nesting in them are cut.

use std::io::{BufReader, Read};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::abridged::Abridged;
use super::api::{Api, JSON};
use super::objects::LONGEST_TEXT;
use super::repeating::Answer;
use super::status::{accepted, found};
use super::stream::{Position, read_page};
use crate::base::time::Deadline;
use crate::net::{Reply, encode};

const PAGE_SIZE: usize = 400;
const PAGE_TIMEOUT: Duration = Duration::from_secs(100);
/// The token for the next page holds the name of this page's last object, and a node can give a CSR or an Event a name
/// that fits in no URL. With names of ordinary length, a token has under 600 characters.
const LONGEST_PAGE_TOKEN: usize = 2048;

/// How much of an object to ask for.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Whole,
    /// Only the metadata. This leaves out the spec and the status, which are most of a Node.
    Metadata,
}

/// What happens while a collection is listed.
pub(super) enum Listing<T> {
    /// A page that starts again before it is complete replaces what it has delivered. The first page may then show a
    /// later state of the collection. Any other page delivers the same objects again.
    PageStarts {
        is_first: bool,
    },
    Item(T),
    PageIsComplete,
}

impl Part {
    /// The `Accept` header that asks for this part of one object.
    pub(super) fn accept_for_object(self) -> &'static str {
        if self == Self::Whole { JSON } else { "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1" }
    }

    /// The `Accept` header that asks for this part of each object in a list.
    fn accept_for_list(self) -> &'static str {
        if self == Self::Whole { JSON } else { "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1" }
    }
}

impl Api {
    /// Returns the object, with a `Reply` that has only the status and headers, or `None` if the object does not exist.
    pub fn read<T: DeserializeOwned>(&self, path: &str, part: Part, deadline: Deadline) -> Result<Option<(T, Reply)>> {
        let read = || {
            let call = self.call_accepting(part.accept_for_object(), "GET", path);
            let mut read_body = |body| Ok(serde_json::from_reader(abridge(body, LONGEST_TEXT))?);
            let answer = self.repeat(&call, deadline, &mut read_body).last?;
            let Some(reply) = found(answer.reply, path)? else { return Ok(None) };
            let object = answer.content.context("the answer has no object")?;
            anyhow::Ok(Some((object, reply)))
        };
        read().with_context(|| format!("cannot read {path}"))
    }

    /// Delivers every object of a collection once. The collection's path may have a query.
    pub fn list<T: DeserializeOwned>(&self, collection: &str, part: Part, deliver: &mut dyn FnMut(T)) -> Result<()> {
        let mut page = Vec::new();
        let listed = self.list_pages(collection, part, LONGEST_TEXT, &mut |step| match step {
            Listing::PageStarts { .. } => page.clear(),
            Listing::Item(object) => page.push(object),
            Listing::PageIsComplete => page.drain(..).for_each(&mut *deliver),
        });
        listed.map(drop).with_context(|| format!("cannot list {collection}"))
    }

    /// Lists a collection page by page, and returns the list's resource version.
    pub(super) fn list_pages<T: DeserializeOwned>(
        &self,
        collection: &str,
        part: Part,
        longest_text: usize,
        deliver: &mut dyn FnMut(Listing<T>),
    ) -> Result<String> {
        // Strings are cut only beyond the longest usable page token, so a cut token is never taken for a whole one.
        let longest_text = longest_text.max(LONGEST_PAGE_TOKEN + 1);
        let mut token = String::new();
        loop {
            let mut ask_for = |limit: &str| -> Result<Position> {
                let path = with_query(collection, &format!("{limit}continue={}", encode(&token)));
                let call = self.call_accepting(part.accept_for_list(), "GET", &path);
                let attempts = self.repeat(&call, Deadline::after(PAGE_TIMEOUT), &mut |body| {
                    deliver(Listing::PageStarts { is_first: token.is_empty() });
                    Ok(read_page(abridge(body, longest_text), &mut |object| deliver(Listing::Item(object)))?)
                });
                content_of(attempts.last?)
            };
            let mut position = ask_for(&format!("limit={PAGE_SIZE}&"))?;
            if position.r#continue.len() > LONGEST_PAGE_TOKEN {
                // Without a limit, this page holds all the rest, and so needs no token for another.
                position = ask_for("")?;
            }
            deliver(Listing::PageIsComplete);
            if position.r#continue.is_empty() {
                return Ok(position.resource_version);
            }
            token = position.r#continue;
        }
    }
}

pub(super) fn with_query(path: &str, query: &str) -> String {
    let separator = if path.contains('?') { '&' } else { '?' };
    format!("{path}{separator}{query}")
}

pub(super) fn abridge(body: Box<dyn Read>, longest_text: usize) -> BufReader<Abridged> {
    BufReader::new(Abridged::new(body, longest_text))
}

/// Returns what was read from the body. Fails unless the status is 200.
pub(super) fn content_of<T>(answer: Answer<T>) -> Result<T> {
    accepted(answer.reply)?;
    answer.content.context("the answer has no content")
}
