//! Keeping within Resource Manager's limits on reads.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::cloud::*;
use super::rig::*;
use crate::support::*;

/// More than the 36 reads that Azure allows for one machine in a burst.
const MANY: usize = 40;

fn untag(rig: &Rig) {
    let mut vm = rig.cloud.vm(NODE);
    vm["tags"] = json!({});
    rig.serve(vec![(resource_id(NODE), 200, vm)]);
}

#[test]
#[ignore = "needs tests/run"]
fn an_untagged_machine_that_keeps_asking_costs_one_read() {
    let rig = need!(Rig::new());
    let server = rig.server(&["--azure-cache-ttl=1h"]);
    untag(&rig);
    for _ in 0..MANY {
        rig.ask(&server).is_refused(409, "not-in-cluster");
    }
    assert_eq!(rig.calls("/subscriptions/").len(), 1);
    rig.client(&server, &[]).envs(rig.cloud.client_environment(8)).finish().ends(0, &rig.cloud.node_name(8));
}

#[test]
#[ignore = "needs tests/run"]
fn a_machine_that_waits_for_its_name_does_not_lock_itself_out_and_still_needs_a_fresh_proof() {
    let rig = need!(Rig::new());
    let server = Server::ready(rig.server_command(&[]).env_remove("AZURE_CACHE_TTL"));
    let name = rig.cloud.node_name(NODE);
    rig.cluster.add_node(&name, "True", json!({}));
    for _ in 0..MANY {
        rig.ask(&server).is_refused(409, "name-in-use");
    }
    rig.send(&server, |_| proof(&fresh("another"), rig.cloud.signer(), &resource_id(NODE)))
        .is_refused(409, "stale-proof");
    rig.cluster.must("DELETE", &format!("/api/v1/nodes/{name}"), json!({}));
    rig.ask(&server).token();
}

#[test]
#[ignore = "needs tests/run"]
fn a_refusal_is_forgotten_in_time_and_an_outage_at_once() {
    let rig = need!(Rig::new());
    let server = rig.server(&["--azure-cache-ttl=1s"]);
    rig.serve(vec![(resource_id(NODE), 400, json!({}))]);
    rig.ask(&server).is_refused(503, "unavailable");
    untag(&rig);
    rig.ask(&server).is_refused(409, "not-in-cluster");
    rig.serve(Vec::new());
    until("the tag is seen", || rig.ask(&server).status == 200);
}

#[test]
#[ignore = "needs tests/run"]
fn a_throttled_principal_pauses_the_reads_for_every_machine() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let throttled = || error(429, "SubscriptionRequestsThrottled").header("Retry-After", "500");
    rig.cloud.intercept(move |request| (request.path == resource_id(NODE)).then(throttled));
    assert_has(&rig.ask(&server).is_refused(503, "unavailable"), "status 429");
    rig.client(&server, &[]).envs(rig.cloud.client_environment(8)).start().logs("asked us to wait");
    assert_eq!(rig.calls("/subscriptions/").len(), 1);
}

#[test]
#[ignore = "needs tests/run"]
fn a_short_pause_is_waited_out_in_full() {
    let rig = need!(Rig::new());
    let server = rig.server(&["--authorization-timeout=100s"]);
    let throttled_at = Mutex::new(None);
    rig.cloud.intercept(move |request| {
        let since = (request.path == resource_id(NODE))
            .then(|| throttled_at.lock().unwrap().get_or_insert_with(Instant::now).elapsed())?;
        (since < Duration::from_secs(2)).then(|| error(429, "SubscriptionRequestsThrottled").header("Retry-After", "2"))
    });
    rig.ask(&server).token();
    assert_eq!(rig.calls("/virtualMachines/").len(), 2);
}

#[test]
#[ignore = "needs tests/run"]
fn more_machines_than_the_principal_may_read_at_once_all_get_in() {
    let rig = need!(Rig::new());
    let server = rig.server(&["--authorization-timeout=100s"]);
    rig.cloud.limit_reads(4.0, 10.0);
    let ask_as = |number| {
        let document = |nonce: &str| content(number, nonce, std::time::SystemTime::now());
        rig.send(&server, |nonce| proof(&document(nonce), rig.cloud.signer(), &resource_id(number))).token()
    };
    std::thread::scope(|scope| (0..8).for_each(|number| drop(scope.spawn(move || ask_as(number)))));
}
