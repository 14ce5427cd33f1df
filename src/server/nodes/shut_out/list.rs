//! This replica's copy of the shut-out list.

use std::sync::Arc;

use anyhow::{Context, Result};

use crate::base::sync::{Alarm, Current, repeat};
use crate::base::time::Deadline;
use crate::kube::records::{BINDINGS, SHUT_OUT, ShutOutList};
use crate::kube::watch::{Event, Watch};
use crate::kube::{Api, Rejected};
use crate::server::ops::{Extra, Extras};

pub struct ShutOuts {
    api: Current<Api>,
    extras: Arc<Extras>,
    /// `None` until the watch has shown it.
    watched: Current<Option<Arc<ShutOutList>>>,
}

impl ShutOuts {
    pub(super) fn watch(api: Current<Api>, extras: Arc<Extras>, changed: Arc<Alarm>) -> Result<Arc<Self>> {
        let shut_outs = Arc::new(Self { api, extras, watched: Current::default() });
        let mut watch =
            Watch::new(format!("{BINDINGS}?fieldSelector=metadata.name%3D{SHUT_OUT}"), crate::kube::Part::Whole);
        let own = shut_outs.clone();
        repeat("shut-out-watch", move || {
            if !own.extras.is_on(Extra::ShutOut) {
                own.watched.set(None);
                changed.ring();
                own.extras.wait_until_on(Extra::ShutOut);
                watch.start_over();
            }
            let mut is_listed = false;
            watch.follow(&own.api.get(), &mut |event: Event<ShutOutList>| {
                match event {
                    Event::Listing | Event::Failed => return,
                    Event::Listed if is_listed => return,
                    Event::Listed | Event::Gone(_) => own.watched.set(Some(Arc::default())),
                    Event::Present(list) => own.watched.set(Some(list.into())),
                }
                is_listed = true;
                changed.ring();
            });
        })?;
        Ok(shut_outs)
    }

    /// Just after the start, this has to ask the API server.
    pub fn list(&self, deadline: Deadline) -> Result<Arc<ShutOutList>> {
        if let Some(list) = self.watched() {
            return Ok(list);
        }
        if self.extras.is_off(Extra::ShutOut) {
            return Ok(Arc::default());
        }
        match self.api.get().get(&format!("{BINDINGS}/{SHUT_OUT}"), deadline) {
            Ok(Some(reply)) => reply.json().map(Arc::new),
            Err(error) if !error.is::<Rejected>() => Err(error).context("cannot read the shut-out list"),
            // The grant is one without shut-outs.
            _ => Ok(Arc::default()),
        }
    }

    pub(super) fn watched(&self) -> Option<Arc<ShutOutList>> {
        Option::clone(&self.watched.get())
    }
}
