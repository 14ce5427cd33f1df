//! Publishing refusals as Kubernetes Events, so that an administrator can see who is waiting.
//! The number of Events is limited, because anybody can cause one by claiming a TPM's key.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use log::debug;

use crate::base::agenda::Agenda;
use crate::base::sync::{Current, lock};
use crate::base::text::{excerpt, printable};
use crate::base::time::{Deadline, rfc3339, unix_seconds};
use crate::kube::records::{EVENTS, Refused};
use crate::kube::{Api, JSON};
use crate::protocol::{Identity, IdentityKey, NodeName, Refusal};
use crate::server::ops::{Extra, Extras};

const PERIOD: Duration = Duration::from_secs(600);
const MAX_PER_PERIOD: usize = 50;
const TIMEOUT: Duration = Duration::from_secs(15);

pub struct RefusalEvents {
    extras: Arc<Extras>,
    recent: Mutex<Recent>,
    waiting: Arc<Agenda<Refused>>,
}

/// The machines that this replica has reported within the last period.
#[derive(Default)]
struct Recent(Vec<(IdentityKey, Instant)>);

impl RefusalEvents {
    pub fn start(api: Current<Api>, extras: Arc<Extras>) -> Result<Self> {
        let events = Self { extras: extras.clone(), recent: Mutex::default(), waiting: Arc::default() };
        let send = move |_: &str, refused: Refused| {
            extras.wait_until_on(Extra::Events);
            if let Err(error) = create(&api.get(), &refused) {
                debug!("cannot publish the refusal of {}: {error:#}", refused.machine);
            }
        };
        events.waiting.serve("events", 1, Box::new(send)).map(|()| events)
    }

    /// It never waits.
    pub fn publish(&self, machine: &Identity, name: Option<NodeName>, address: IpAddr, refusal: &Refusal) {
        if self.extras.is_off(Extra::Events) || !lock(&self.recent).make_room(machine.key(), Instant::now()) {
            return;
        }
        let message = excerpt(&printable(&format!("{machine} at {address}: {refusal}")));
        let (reason, time) = (refusal.reason, rfc3339(SystemTime::now()));
        let refused = Refused { machine: machine.clone(), name, address, reason, message, time };
        self.waiting.schedule(machine.as_str(), refused, Duration::ZERO, 0);
    }
}

impl Recent {
    /// Returns whether the machine may be reported now.
    fn make_room(&mut self, machine: IdentityKey, now: Instant) -> bool {
        self.0.retain(|(_, reported)| now < *reported + PERIOD);
        let has_room = self.0.len() < MAX_PER_PERIOD && self.0.iter().all(|(other, _)| *other != machine);
        self.0.extend(has_room.then_some((machine, now)));
        has_room
    }
}

/// The name has the machine and the period in it, so a second replica's Event is a conflict. A dry run
/// with the previous period's name shows whether one was made just before this period began.
fn create(api: &Api, refused: &Refused) -> Result<()> {
    let period = unix_seconds(SystemTime::now()) / PERIOD.as_secs();
    let event = |period: u64| refused.to_event(&format!("node-authorizer.{}.{period}", refused.machine.key()));
    let deadline = Deadline::after(TIMEOUT);
    if api.ask(&format!("{EVENTS}?dryRun=All"), &event(period.saturating_sub(1)), deadline)?.status == 409 {
        return Ok(());
    }
    let reply = api.send("POST", EVENTS, JSON, &event(period), deadline)?;
    if reply.status == 409 { Ok(()) } else { reply.success().map(drop) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_is_reported_once_in_a_period_and_few_are_in_all() {
        let (mut recent, start) = (Recent::default(), Instant::now());
        let mut reported = |machines: std::ops::Range<u32>, seconds| {
            let (now, key) =
                (start + Duration::from_secs(seconds), |n: u32| Identity::new("tpm", &n.to_string()).key());
            machines.filter(|number| recent.make_room(key(*number), now)).count()
        };
        assert_eq!([reported(0..1, 0), reported(0..1, 599), reported(0..1000, 599)], [1, 0, 49]);
        assert_eq!([reported(0..1000, 600), reported(0..1000, 1199)], [1, 49]);
    }
}
