//! The calls to the API server that administrators' commands share.

use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::base::time::Deadline;
use crate::kube::records::{BINDINGS, SHUT_OUT, ShutOutList};
use crate::kube::{Api, JSON};
use crate::net::encode;

/// The time for one call, with its retries.
pub fn deadline() -> Deadline {
    Deadline::after(Duration::from_secs(30))
}

/// `None` if the object does not exist.
pub fn get<T: DeserializeOwned>(api: &Api, path: &str) -> Result<Option<T>> {
    let object = api.get(path, deadline()).and_then(|reply| reply.map(|reply| reply.json()).transpose());
    object.with_context(|| format!("cannot read {path}"))
}

/// A cluster without the grant has an empty list.
pub fn shut_out_list(api: &Api) -> Result<ShutOutList> {
    get(api, &format!("{BINDINGS}/{SHUT_OUT}")).map(Option::unwrap_or_default)
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: PageMetadata,
    items: Option<Vec<T>>,
}

#[derive(Deserialize)]
struct PageMetadata {
    r#continue: Option<String>,
}

/// Every object of a collection, whose path has a query.
pub fn list<T: DeserializeOwned>(api: &Api, collection: &str) -> Result<Vec<T>> {
    let (mut objects, mut next) = (Vec::new(), String::new());
    loop {
        let path = format!("{collection}&limit=100&continue={}", encode(&next));
        let page: Page<T> = get(api, &path)?.with_context(|| format!("there is no {collection}"))?;
        objects.extend(page.items.into_iter().flatten());
        next = page.metadata.r#continue.unwrap_or_default();
        if next.is_empty() {
            return Ok(objects);
        }
    }
}

/// Says whether the object existed.
pub fn delete(api: &Api, path: &str) -> Result<bool> {
    let outcome = api.send("DELETE", path, JSON, &json!({}), deadline());
    let existed = outcome.and_then(|reply| match reply.status {
        // `get` tells the API server's own 404 from that of a proxy, which would hide a live object.
        404 if api.get(path, deadline())?.is_none() => Ok(false),
        _ => reply.success().map(|_| true),
    });
    existed.with_context(|| format!("cannot delete {path}"))
}

#[derive(Deserialize)]
struct Review {
    status: ReviewStatus,
}

#[derive(Deserialize)]
struct ReviewStatus {
    allowed: bool,
}

/// Whether another user may do what these `resourceAttributes` describe.
pub fn user_may(api: &Api, user: &str, groups: &[&str], attributes: Value) -> Result<bool> {
    let review = json!({"spec": {"user": user, "groups": groups, "resourceAttributes": attributes}});
    let reply = api.ask("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review, deadline())?;
    Ok(reply.success()?.json::<Review>()?.status.allowed)
}
