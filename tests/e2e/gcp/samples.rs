//! Tokens that Google signed: each `NAME.jwt`, with its `NAME.jwks.json` and `NAME.claims.json`.

use node_authorizer::base::time::from_unix_seconds;
use node_authorizer::identity::gcp::token::{Claims, IdentityToken, KeySet};

use super::{INSTANCES, KEYS, Site};
use crate::support::*;

struct Sample {
    token: String,
    keys: String,
    claims: Value,
}

fn all() -> Result<Vec<Sample>, String> {
    let paths = std::fs::read_dir(samples("gcp")?).unwrap().map(|entry| entry.unwrap().path());
    let load = |path: std::path::PathBuf| {
        let read = |extension| std::fs::read_to_string(path.with_extension(extension)).unwrap();
        let claims = serde_json::from_str(&read("claims.json")).unwrap();
        Sample { token: read("jwt").trim().to_owned(), keys: read("jwks.json"), claims }
    };
    let found: Vec<_> = paths.filter(|path| path.extension().is_some_and(|it| it == "jwt")).map(load).collect();
    assert!(!found.is_empty());
    Ok(found)
}

fn verify(token: &str, keys: &KeySet) -> Option<Claims> {
    let token = IdentityToken::parse(token.as_bytes()).ok()?;
    token.verify(keys.find(&token.key_id)?).ok()
}

fn altered(token: &str, position: usize) -> String {
    let other = if &token[position..=position] == "A" { "B" } else { "A" };
    [&token[..position], other, &token[position + 1..]].concat()
}

#[test]
#[ignore = "needs tests/run"]
fn a_real_token_verifies_in_its_hour_and_fails_with_any_character_altered() {
    for Sample { token, keys, claims: expected } in need!(all()) {
        let keys = KeySet::parse(keys.as_bytes()).unwrap();
        let claims = verify(&token, &keys).unwrap();
        let block = &expected["google"]["compute_engine"];
        assert_eq!(
            json!([
                claims.instance_id,
                claims.project,
                claims.place.zone(),
                claims.place.name(),
                claims.service_account
            ]),
            json!([
                block["instance_id"],
                block["project_id"],
                block["zone"],
                block["instance_name"],
                expected["email"]
            ])
        );
        let (audience, issued) = (expected["aud"].as_str().unwrap(), expected["iat"].as_u64().unwrap());
        let is_fresh = |audience, seconds| claims.check_fresh(audience, from_unix_seconds(seconds)).is_ok();
        assert!(is_fresh(audience, issued) && is_fresh(audience, issued - 60));
        assert!(
            !is_fresh("another", issued) && !is_fresh(audience, issued - 600) && !is_fresh(audience, issued + 4200)
        );
        for position in 0..token.len() {
            assert!(verify(&altered(&token, position), &keys).is_none(), "{position}");
        }
    }
}

#[test]
#[ignore = "needs tests/run"]
fn the_server_accepts_a_real_signature_and_finds_the_token_stale() {
    for Sample { token, keys, claims } in need!(all()) {
        let site = need!(Site::new(&[]));
        site.intercept(KEYS, move |_| Some(MockReply::new(200, &keys)));
        site.send(|_| altered(&token, token.len() - 9)).is_refused(403, "bad-signature");
        site.send(|_| token.clone()).is_refused(409, "stale-proof");
        let id = claims["google"]["compute_engine"]["instance_id"].as_str().unwrap();
        assert_has(&site.server.logs("stale-proof"), &format!("machine=gcp:{id}"));
        assert_eq!(site.calls(INSTANCES), 0);
    }
}
