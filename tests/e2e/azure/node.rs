//! The client on an Azure machine.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::cloud::*;
use super::rig::*;
use crate::support::*;

#[test]
#[ignore = "needs tests/run"]
fn a_machine_joins_under_its_computer_name_with_the_masters_managed_identity() {
    let rig = need!(Rig::new());
    let server = rig.server(&["--verbose", "--feature=verify-client-cert=false"]);
    rig.joins_as(&server, &rig.cloud.node_name(NODE));
    assert_has(&server.logs("event=join"), &format!("azure:{}", vm_id(NODE)));

    let [request] = &rig.calls("/oauth2/token")[..] else { panic!("not one token request") };
    let expected = json!({"api-version": "2018-02-01", "resource": "https://management.core.windows.net/"});
    assert_eq!(json!(request.fields()), expected);
    assert_eq!(rig.calls("/virtualMachines/")[0].header("authorization"), format!("Bearer {MANAGED_TOKEN}"));
    assert!(!server.log().contains(MANAGED_TOKEN));
}

#[test]
#[ignore = "needs tests/run"]
fn the_client_outlasts_a_starting_metadata_service_and_a_cached_document() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let (cached, calls) = (json!({"signature": sign(&fresh("older"), rig.cloud.signer())}), AtomicUsize::new(0));
    rig.cloud.intercept(move |request| {
        match request.path.contains("attested").then(|| calls.fetch_add(1, Ordering::SeqCst))? {
            call @ 0..3 => Some(MockReply::new([404, 410, 429][call], "")),
            3 => Some(MockReply::json(200, &cached)),
            _ => None,
        }
    });
    rig.joins_as(&server, &rig.cloud.node_name(NODE));
    let asked = rig.calls("attested");
    assert!(asked.len() == 5 && asked.iter().all(|request| request.query == asked[0].query));
    assert!(!server.log().contains("stale-proof"));
}

#[test]
#[ignore = "needs tests/run"]
fn a_document_that_stays_old_is_named_and_never_sent() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let cached = json!({"signature": sign(&fresh("older"), rig.cloud.signer())});
    rig.cloud.intercept(move |request| request.path.contains("attested").then(|| MockReply::json(200, &cached)));
    rig.client(&server, &[]).start().logs("a document with an older nonce");
    assert!(!server.log().contains("event=join"));
}

#[test]
#[ignore = "needs tests/run"]
fn identity_and_a_dry_run_show_the_machine() {
    let rig = need!(Rig::new());
    let line = format!("azure:{} {}", vm_id(NODE), rig.cloud.node_name(NODE));
    let shown = binary(&["identity", "--authorizer=azure"]).envs(rig.cloud.client_environment(NODE)).finish();
    assert_eq!(shown.succeeds().stdout.trim(), line);

    let server = rig.server(&[]);
    assert_has(&rig.client(&server, &["--dry-run"]).finish().stdout, &vm_id(NODE));
    assert_has(&server.logs("event=dry-run"), "outcome=allowed");
    assert!(!rig.lab.has("bootstrap.kubeconfig"));
}

#[test]
fn a_machine_outside_azure_is_told_which_service_is_missing() {
    binary(&["identity", "--authorizer=azure"]).finish().ends(1, "Azure's metadata service");
}
