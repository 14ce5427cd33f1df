//! Each check of the identity token, failing alone. None of them costs a look-up.

use super::cloud::{self, KEY_ID, SERVICE_ACCOUNT};
use super::{INSTANCES, KEYS, Site};
use crate::support::*;

#[test]
#[ignore = "needs tests/run"]
fn each_claim_is_checked() {
    let site = need!(Site::new(&["--gcp-service-account", &format!("a@example.com,{SERVICE_ACCOUNT}")]));
    let now = site.cloud.fleet.claims(0, "")["iat"].as_u64().unwrap();
    let fleet = &site.cloud.fleet;
    let by_position = json!([fleet.id(0).to_string(), fleet.name(0), cloud::PROJECT, cloud::ZONE]);
    // Each row changes one claim of a token that is otherwise accepted, so only that claim can cause the refusal.
    for (claim, value, status, code) in [
        ("/iss", json!("https://issuer.example"), 403, "bad-proof"),
        ("/aud", json!(null), 403, "bad-proof"),
        ("/exp", json!(null), 403, "bad-proof"),
        ("/google", json!(null), 403, "bad-proof"),
        ("/google/compute_engine", by_position, 403, "bad-proof"),
        ("/google/compute_engine/zone", json!(".."), 403, "bad-proof"),
        ("/google/compute_engine/instance_name", json!("a/b?c"), 403, "bad-proof"),
        ("/google/compute_engine/instance_id", json!(""), 403, "bad-proof"),
        ("/exp", json!(now - 600), 409, "stale-proof"),
        ("/iat", json!(now + 3000), 409, "stale-proof"),
        ("/iat", json!(u64::MAX), 409, "stale-proof"),
        ("/google/compute_engine/project_id", json!("other-project"), 403, "foreign-machine"),
        ("/email", json!("other@example.com"), 403, "foreign-machine"),
        ("/email", json!(null), 403, "foreign-machine"),
        ("/email_verified", json!(false), 403, "foreign-machine"),
    ] {
        site.ask_with(|claims| *claims.pointer_mut(claim).unwrap() = value).is_refused(status, code);
    }
    assert_has(&site.server.logs("foreign-machine"), &format!("machine=gcp:{}", site.cloud.fleet.id(0)));
    assert_eq!(site.calls(INSTANCES), 0);
    site.ask().token();
}

#[test]
#[ignore = "needs tests/run"]
fn a_replayed_proof_and_another_clusters_proof_are_refused() {
    let site = need!(Site::new(&[]));
    let token_for = |audience: &str| cloud::sign(&cloud::header(KEY_ID), &site.cloud.fleet.claims(0, audience));
    let mut used = String::new();
    let first = site.send(|audience| {
        used = token_for(audience);
        used.clone()
    });
    first.token();

    site.send(|_| used.clone()).is_refused(409, "stale-proof");
    let mut unchallenged = site.lab.connect(&site.server, Some("client"));
    unchallenged.request("POST", "/authorize/asked", used.as_bytes()).is_refused(409, "stale-proof");
    site.send(|audience| token_for(&audience.replace(Lab::CLUSTER_NAME, "other"))).is_refused(409, "stale-proof");
    assert_eq!(site.calls(INSTANCES), 1);
}

#[test]
#[ignore = "needs tests/run"]
fn the_signature_is_checked_before_anything_is_believed() {
    let site = need!(Site::new(&[]));
    let token = |node, audience: &str| cloud::sign(&cloud::header(KEY_ID), &site.cloud.fleet.claims(node, audience));
    let with_signature = |token: String, other: &str| {
        format!("{}.{}", token.rsplit_once('.').unwrap().0, other.rsplit('.').next().unwrap())
    };
    site.send(|audience| with_signature(token(0, audience), &token(1, audience))).is_refused(403, "bad-signature");
    site.send(|_| with_signature(token(0, "stale as well"), "")).is_refused(403, "bad-signature");
    assert_has(&site.server.logs("bad-signature"), "machine=- ");
    for header in
        [json!({"alg": "none", "kid": KEY_ID}), json!({"alg": "HS256", "kid": KEY_ID}), json!({"alg": "RS256"})]
    {
        site.ask_under(&header).is_refused(403, "bad-proof");
    }
    for document in ["", "..", "{}", "a.b.c.d", "W10.e30."] {
        site.send(|_| document.to_owned()).is_refused(403, "bad-proof");
    }
    assert_eq!(site.calls(INSTANCES), 0);
}

#[test]
#[ignore = "needs tests/run"]
fn a_new_key_is_fetched_when_a_token_names_it() {
    let site = need!(Site::new(&[]));
    site.ask().token();
    site.intercept(KEYS, |_| {
        let mut set = cloud::key_set(&[KEY_ID, "second"]);
        set["keys"].as_array_mut().unwrap().insert(0, json!({"kty": "EC", "kid": "of another kind"}));
        Some(MockReply::json(200, &set))
    });
    site.ask_under(&cloud::header("second")).token();
    assert_eq!(site.calls(KEYS), 2);
}

#[test]
#[ignore = "needs tests/run"]
fn unknown_key_ids_cause_few_fetches_and_choose_no_url() {
    let (site, elsewhere) = (need!(Site::new(&[])), Mock::start(|_| MockReply::new(404, "")));
    let started = std::time::Instant::now();
    for number in 0..50 {
        let header = json!({"alg": "RS256", "kid": format!("../{number}"), "jku": elsewhere.url, "x5u": elsewhere.url});
        assert_has(&site.ask_under(&header).is_refused(503, "unavailable"), "not among Google's");
    }
    assert!(site.calls(KEYS) as u64 <= 2 + started.elapsed().as_secs() / 10);
    assert!(elsewhere.requests().is_empty());
}
