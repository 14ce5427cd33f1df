//! The exchange by hand, with tpm2-tools in the client's place.

use node_authorizer::base::text::{from_base64, to_base64};
use node_authorizer::base::time::Deadline;
use node_authorizer::identity::tpm::wire::sized;
use node_authorizer::pki::sha256_hex;
use ring::hmac;

use super::{Site, Swtpm, judged_tpm};
use crate::support::*;

/// Makes an endorsement key and an attestation key, and returns the request for a challenge.
fn public_areas(tpm: &Swtpm) -> Value {
    for words in ["createek -G ecc -c ek.ctx -u ek.pub", "createak -C ek.ctx -G ecc -c ak.ctx -u ak.pub"] {
        tpm.tool(words).finish().succeeds();
        tpm.tool("flushcontext -t").finish().succeeds();
    }
    let area = |name| to_base64(&std::fs::read(tpm.file(name)).unwrap()[2..]);
    json!({"EndorsementKey": area("ek.pub"), "Object": area("ak.pub")})
}

fn challenge(site: &Site, request: &Value) -> (Wire, Answer) {
    let mut wire = site.lab.connect(&site.server, None);
    let answer = wire.request("POST", "/challenge", request.to_string().as_bytes());
    (wire, answer)
}

/// The proof, if the TPM can activate the credential.
fn activate(tpm: &Swtpm, challenge: &Answer) -> Option<Vec<u8>> {
    assert_eq!(challenge.status, 200, "{}", challenge.body);
    let field = |name| sized(&from_base64(challenge.json()[name].as_str().unwrap()).unwrap());
    let magic_and_version = hex::decode("badcc0de00000001").unwrap();
    std::fs::write(tpm.file("credential"), [magic_and_version, field("Credential"), field("Seed")].concat()).unwrap();
    for words in ["flushcontext -t", "startauthsession --policy-session -S session", "policysecret -S session -c e"] {
        tpm.tool(words).finish().succeeds();
    }
    let activation =
        tpm.tool("activatecredential -c ak.ctx -C ek.ctx -i credential -o secret -P session:session").finish();
    (activation.code == Some(0)).then(|| proof(&std::fs::read(tpm.file("secret")).unwrap()))
}

fn proof(secret: &[u8]) -> Vec<u8> {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), b"node-authorizer tpm proof");
    json!({"Proof": to_base64(tag)}).to_string().into_bytes()
}

fn authorize(wire: &mut Wire, proof: &[u8]) -> Answer {
    wire.request("POST", "/authorize/any", proof)
}

#[test]
#[ignore = "needs tests/run"]
fn tpm2_tools_derives_the_same_endorsement_key() {
    let tpm = need!(judged_tpm());
    let line = tpm.enrolment("Edge-1");
    tpm.tool("createek -G ecc -c ek.ctx").finish().succeeds();
    tpm.tool("readpublic -c ek.ctx -f der -o ek.der").finish().succeeds();
    assert_eq!(line, format!("tpm:{} edge-1\n", sha256_hex(&std::fs::read(tpm.file("ek.der")).unwrap())));
}

#[test]
#[ignore = "needs tests/run"]
fn tpm2_tools_activates_our_credential_and_its_proof_works_once() {
    let site = need!(Site::new());
    let request = public_areas(&site.tpm);
    let (mut wire, credential) = challenge(&site, &request);
    let proof = activate(&site.tpm, &credential).unwrap();

    authorize(&mut site.lab.connect(&site.server, None), &proof).is_refused(409, "stale-proof");
    authorize(&mut challenge(&site, &request).0, &proof).is_refused(403, "bad-signature");
    let token = authorize(&mut wire, &proof).token();
    if let Ok(again) = wire.try_request("POST", "/authorize/any", &proof) {
        again.is_refused(409, "stale-proof");
    }
    site.cluster.redeem(&token, &site.name);
}

#[test]
#[ignore = "needs tests/run"]
fn another_tpm_that_presents_the_enrolled_key_gets_nothing() {
    let (site, other) = (need!(Site::new()), need!(Swtpm::start()));
    let mut request = public_areas(&other);
    request["EndorsementKey"] = public_areas(&site.tpm)["EndorsementKey"].take();
    let (mut wire, credential) = challenge(&site, &request);
    assert_eq!(activate(&other, &credential), None);
    authorize(&mut wire, &proof(&[0; 32])).is_refused(403, "bad-signature");
    assert_has(&site.server.logs("reason=bad-signature"), &site.tpm.identity());
    // The credential is bound to the object as well, which the enrolled TPM does not hold.
    assert_eq!(activate(&site.tpm, &credential), None);
    authorize(&mut challenge(&site, &request).0, br#"{"Proof": ""}"#).is_refused(403, "bad-signature");
}

#[test]
#[ignore = "needs tests/run"]
fn a_machine_that_is_removed_after_its_challenge_is_refused() {
    use node_authorizer::identity::{JoinRequest, ServerSettings, sources::TPM};
    use node_authorizer::inventory::Machines;

    // In process, so that no connection has to outlast a reload.
    let tpm = need!(judged_tpm());
    let enrolled = Machines::parse(&tpm.enrolment("edge"), node_authorizer::identity::check_identity).unwrap();
    let authorizer = (TPM.authorizer)(&ServerSettings { has_machines_file: true, ..Default::default() }).unwrap();
    let issued = authorizer.challenge(public_areas(&tpm).to_string().as_bytes()).unwrap();
    let answer = Answer { status: 200, headers: Default::default(), body: String::from_utf8(issued.reply).unwrap() };
    let proof = activate(&tpm, &answer).unwrap();
    let authorize = |machines| {
        authorizer.authorize(&JoinRequest {
            asked_name: &"any".parse().unwrap(),
            document: &proof,
            challenge: Some(&issued.kept),
            peer: [127, 0, 0, 1].into(),
            certificate: None,
            machines,
            now: std::time::SystemTime::now(),
            deadline: Deadline::after(PATIENCE),
        })
    };
    let nobody = Machines::default();
    assert_eq!(authorize(&enrolled).unwrap().name().as_str(), "edge");
    assert_eq!(authorize(&nobody).unwrap_err().reason.code(), "not-enrolled");
}

#[test]
#[ignore = "needs tests/run"]
fn malformed_requests_are_refused() {
    let site = need!(Site::new());
    let good = public_areas(&site.tpm);
    let with = |name: &str, value: Value| {
        let mut request = good.clone();
        request[name] = value;
        request
    };
    for request in [
        json!([]),
        with("EndorsementKey", good["Object"].clone()),
        with("EndorsementKey", json!("not base64")),
        with("Object", json!(null)),
        with("Object", json!(to_base64([0, 0x23, 0, 4]))),
        with("Object", json!(to_base64([0, 0x0b].repeat(600)))),
    ] {
        challenge(&site, &request).1.is_refused(403, "bad-proof");
    }
    authorize(&mut challenge(&site, &good).0, b"").is_refused(403, "bad-proof");
}

#[test]
#[ignore = "needs tests/run"]
fn callers_who_are_not_enrolled_cost_no_api_call() {
    let (tpm, stranger, cluster) = (need!(judged_tpm()), need!(Swtpm::start()), need!(Cluster::shared()));
    let (lab, name) = (Lab::new(), unique("edge"));
    let api = cluster.as_token(&cluster.service_account_token());
    // Watches get no answer from this recorder, and a join needs none.
    let recorder = Mock::start_tls(&lab, move |request| {
        if request.query.contains("watch") {
            return MockReply::new(503, "");
        }
        let path = format!("{}?{}", request.path, request.query);
        let call = api.call(&request.method, &path).body("application/json", &request.body).limit(1 << 30);
        let reply = call.send(Deadline::after(PATIENCE)).unwrap();
        MockReply::new(reply.status, &reply.body)
    });
    let mut kubeconfig = cluster.kubeconfig(json!({"token": "unused"}));
    kubeconfig["clusters"][0]["cluster"] = json!({"server": recorder.url, "certificate-authority": lab.file("ca.pem")});
    let (kubeconfig, machines) =
        (lab.write("recorded", kubeconfig.to_string()), lab.write("machines", tpm.enrolment(&name)));
    let flags = ["--machines", &machines, "--kubeconfig", &kubeconfig, "--feature=verify-client-cert=false"];
    let site = Site { server: lab.server(cluster, "tpm", &flags), cluster, lab, tpm, name };

    let (unknown, mut borrowed) = (public_areas(&stranger), public_areas(&site.tpm));
    site.tpm.tool("flushcontext -t").finish().succeeds();
    borrowed["Object"] = unknown["Object"].clone();
    // The server's own watches and checks go on meanwhile, and it marks the Nodes of other tests.
    let calls_for_joins = || {
        let is_for_a_join = |request: &&MockRequest| {
            [&site.name, "any"].iter().any(|name| request.path.ends_with(&format!("/nodes/{name}")))
                || request.path.contains("/secrets") && !request.query.contains("dryRun")
        };
        recorder.requests().iter().filter(is_for_a_join).filter(|request| request.method != "DELETE").count()
    };
    let before = calls_for_joins();
    for _ in 0..20 {
        // It does not learn whether a key is enrolled until it has proved that it holds the key.
        authorize(&mut challenge(&site, &unknown).0, &proof(b"")).is_refused(403, "bad-signature");
        authorize(&mut site.lab.connect(&site.server, None), &proof(b"")).is_refused(409, "stale-proof");
        authorize(&mut challenge(&site, &borrowed).0, &proof(b"")).is_refused(403, "bad-signature");
    }
    let mut not_enrolled = site.lab.client(cluster, &site.server.url, "tpm", &["--tpm", &stranger.socket]);
    stranger.tool("flushcontext -t").finish().succeeds();
    not_enrolled.start().logs("not-enrolled");
    assert_eq!(calls_for_joins(), before);
    site.joins();
    assert!(calls_for_joins() > before);
}
