//! Publishing refusals as Kubernetes Events, so that an administrator can see who is waiting.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use log::debug;

use crate::base::agenda::Agenda;
use crate::base::sync::{Current, lock};
use crate::base::text::{excerpt, printable};
use crate::base::time::{Deadline, rfc3339, unix_seconds};
use crate::kube::records::{EVENT_PERIOD, EVENTS, MAX_EVENTS_PER_PERIOD, Refused};
use crate::kube::{Api, JSON};
use crate::protocol::{Identity, NodeName, Refusal};

pub struct Events {
    api: Current<Api>,
    recent: Mutex<Recent>,
    sender: Arc<Agenda>,
}

/// What this replica has reported within the last period.
#[derive(Default)]
struct Recent(Vec<(String, Instant)>);

impl Events {
    pub fn new(api: Current<Api>) -> Self {
        Self { api, recent: Mutex::default(), sender: Agenda::new("events", 1) }
    }

    /// It never waits.
    pub fn publish(
        &self,
        machine: &Identity,
        name: Option<NodeName>,
        address: IpAddr,
        refusal: &Refusal,
        is_warning: bool,
    ) {
        let (topic, now) = (format!("{}.{}", machine.key(), refusal.reason.code()), SystemTime::now());
        if !lock(&self.recent).make_room(&topic, Instant::now()) {
            return;
        }
        let message = excerpt(&printable(&format!("{machine} at {address}: {refusal}")));
        let refused =
            Refused { machine: machine.clone(), name, address, reason: refusal.reason, message, time: rfc3339(now) };
        // With the period in its name, another replica's Event for the same thing is a conflict.
        let (api, name) =
            (self.api.get(), format!("node-authorizer.{topic}.{}", unix_seconds(now) / EVENT_PERIOD.as_secs()));
        let send = move || {
            let reply = api.send("POST", EVENTS, JSON, &refused.to_event(&name, is_warning), Deadline::for_one_call());
            if let Err(error) = reply.and_then(|reply| reply.success()) {
                debug!("did not publish the refusal of {}: {error:#}", refused.machine);
            }
        };
        self.sender.schedule(&topic, Duration::ZERO, Box::new(send));
    }
}

impl Recent {
    /// Returns whether the topic may be reported now.
    fn make_room(&mut self, topic: &str, now: Instant) -> bool {
        self.0.retain(|(_, reported)| now < *reported + EVENT_PERIOD);
        let has_room = self.0.len() < MAX_EVENTS_PER_PERIOD && self.0.iter().all(|(other, _)| other != topic);
        self.0.extend(has_room.then(|| (topic.to_owned(), now)));
        has_room
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_is_reported_once_in_a_period_and_few_are_in_all() {
        let (mut recent, start) = (Recent::default(), Instant::now());
        let mut reported = |machines: std::ops::Range<u32>, seconds| {
            machines
                .filter(|number| recent.make_room(&number.to_string(), start + Duration::from_secs(seconds)))
                .count()
        };
        assert_eq!([reported(0..1, 0), reported(0..1, 599), reported(0..1000, 599)], [1, 0, 49]);
        assert_eq!([reported(0..1000, 600), reported(0..1000, 1199)], [1, 49]);
    }
}
