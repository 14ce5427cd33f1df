//! Trouble at AWS is never held against a node.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::cloud::{self, Instance};
use super::rig::*;
use crate::support::*;

/// Answers `count` times with `fault`, and then as usual.
pub fn at_first(count: usize, fault: MockReply) -> impl Fn(&MockRequest, MockReply) -> MockReply + Send + Sync {
    let seen = AtomicUsize::new(0);
    move |_, usual| if seen.fetch_add(1, Ordering::SeqCst) < count { MockReply(fault.0.clone()) } else { usual }
}

#[test]
#[ignore = "needs tests/run"]
fn throttling_and_hiccups_are_retried_within_one_request() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    for (action, fault) in [
        (STS, sts_error(400, "Throttling", "Rate exceeded")),
        (STS, MockReply::new(500, "")),
        (EC2, cloud::ec2_error(503, "RequestLimitExceeded")),
        (EC2, cloud::ec2_error(400, "RequestLimitExceeded")),
        (EC2, cloud::ec2_error(500, "InternalError")),
        (EC2, MockReply(Vec::new())),
    ] {
        let before = rig.cloud.calls(action);
        rig.alter(action, at_first(2, fault));
        rig.join(&server).token();
        assert_eq!(rig.cloud.calls(action) - before, 3);
    }
}

#[test]
#[ignore = "needs tests/run"]
fn an_outage_or_a_senseless_reply_is_unavailable_and_soon_forgotten() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let elsewhere = Mock::start(|_| MockReply::new(500, ""));
    for action in [STS, EC2] {
        for fault in [
            cloud::ec2_error(503, "Unavailable").header("Retry-After", "60"),
            MockReply::new(403, "<html>The proxy forbids it.</html>"),
            MockReply::new(307, "").header("Location", &elsewhere.url),
            MockReply::new(200, ""),
            MockReply::new(200, "<html>Please log in.</html>"),
            MockReply::new(200, "<DescribeInstancesResponse><reservationSet>"),
            MockReply::new(200, "<!DOCTYPE a [<!ENTITY b \"c\">]><a>&b;</a>"),
            MockReply::new(200, "<a>".repeat(100_000)),
            MockReply::new(200, " ".repeat(4 << 20)),
        ] {
            rig.alter(action, move |_, _| MockReply(fault.0.clone()));
            rig.join(&server).is_refused(503, "unavailable");
        }
        rig.restore();
        rig.join(&server).token();
    }
    assert!(elsewhere.requests().is_empty());
}

#[test]
#[ignore = "needs tests/run"]
fn a_missing_permission_is_named() {
    let rig = need!(Rig::new());
    rig.alter(EC2, |_, _| cloud::ec2_error(403, "UnauthorizedOperation"));
    let said = rig.join(&rig.server(&[])).is_refused(503, "unavailable");
    assert_has(&said, "from the instance profile: allow them ec2:DescribeInstances");
}

#[test]
#[ignore = "needs tests/run"]
fn the_client_waits_for_an_instance_that_ec2_shows_late() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    rig.alter(EC2, at_first(2, cloud::not_found(&[rig.node])));
    assert_has(&rig.client(&server, &[]).finish().ends(0, &rig.node.name()).stderr, "not-in-cluster");
}

#[test]
#[ignore = "needs tests/run"]
fn pages_are_followed_but_not_for_ever() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    rig.alter(EC2, |request, usual| match request.fields().get("NextToken").map(String::as_str) {
        None => cloud::instances(&[], "a+b/c="),
        Some("a+b/c=") => cloud::instances(&[Instance(1)], "last"),
        Some(_) => usual,
    });
    assert_eq!(rig.join(&server).json()["Spec"]["NodeName"], rig.node.name());
    rig.alter(EC2, |_, _| cloud::instances(&[], "more"));
    assert_has(&rig.join(&server).is_refused(503, "unavailable"), "pages");
}
