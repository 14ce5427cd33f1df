//! The fresh proof.

use super::cloud::{self, ACCOUNT, Instance, MASTER};
use super::rig::*;
use crate::support::*;

#[test]
#[ignore = "needs tests/run"]
fn an_instance_joins_under_its_private_dns_name_and_no_secret_is_logged() {
    let rig = need!(Rig::new());
    let (server, name) = (rig.server(&["--verbose"]), rig.node.name());
    let client = rig.client(&server, &["--verbose", "--node-name=another"]).finish();
    let client = client.ends(0, &format!("authorized as {name}"));
    rig.cluster.redeem(&rig.lab.token(), &name);

    assert_has(&server.logs("event=join"), &format!("aws:{}", rig.node.id()));
    assert_eq!((rig.cloud.calls(STS), rig.cloud.calls(EC2)), (1, 1));
    let sent = &rig.requests_for(STS)[0];
    assert_has(sent.header("authorization"), &format!("{CLUSTER_HEADER};{NONCE_HEADER},"));
    assert_eq!((sent.header(CLUSTER_HEADER), sent.header(NONCE_HEADER).len()), (Lab::CLUSTER_NAME, 32));
    for secret in ["secret-key-", "session/token", "metadata-session-token", "Signature="] {
        assert!(!client.stderr.contains(secret) && !server.log().contains(secret), "{secret}");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn a_fresh_proof_needs_no_client_certificate() {
    let rig = need!(Rig::new());
    let server = rig.server(&["--feature=verify-client-cert=false", "--aws-node-name=instance-id"]);
    let mut client = rig.client(&server, &[]);
    client.env_remove("TLS_CERT").env_remove("TLS_PRIVATE_KEY");
    client.finish().ends(0, &format!("authorized as {}", rig.node.id()));
}

#[test]
#[ignore = "needs tests/run"]
fn a_replayed_proof_is_refused() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let mut used = Value::Null;
    let first = rig.join_with(&server, |challenge| {
        used = proof(rig.node, &challenge, &[]);
        used.clone()
    });
    first.token();

    rig.send_unchallenged(&server, &used).is_refused(409, "stale-proof");
    rig.join_with(&server, |_| used.clone()).is_refused(409, "stale-proof");
    assert_eq!(rig.cloud.calls(STS), 1);
    let relabelled = rig.join_with(&server, |challenge| {
        used["Sts"]["Nonce"] = challenge["Nonce"].clone();
        used
    });
    relabelled.is_refused(403, "bad-signature");
    assert_eq!(rig.cloud.calls(EC2), 1);
}

#[test]
#[ignore = "needs tests/run"]
fn another_clusters_proof_is_refused_even_over_our_nonce() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let for_another = |mut challenge: Value| {
        challenge["Cluster"] = "other.example".into();
        proof(rig.node, &challenge, &[])
    };
    assert_has(&rig.join_with(&server, for_another).is_refused(403, "foreign-machine"), "other.example");
    let relabelled = rig.join_with(&server, |challenge| {
        let mut proof = for_another(challenge);
        proof["Sts"]["Cluster"] = Lab::CLUSTER_NAME.into();
        proof
    });
    relabelled.is_refused(403, "bad-signature");
    assert_eq!(rig.cloud.calls(EC2), 0);
}

#[test]
#[ignore = "needs tests/run"]
fn the_signature_must_cover_the_nonce_and_the_cluster_and_be_the_keys_own() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    for header in [NONCE_HEADER, CLUSTER_HEADER] {
        rig.join_with(&server, |challenge| proof(rig.node, &challenge, &[header])).is_refused(403, "bad-signature");
    }
    let as_another = rig.join_with(&server, |challenge| {
        let mut proof = proof(rig.node, &challenge, &[]);
        proof["Sts"]["AccessKeyId"] = Instance(MASTER).credentials()["AccessKeyId"].clone();
        proof
    });
    as_another.is_refused(403, "bad-signature");
    assert_eq!(rig.cloud.calls(EC2), 0);
}

#[test]
#[ignore = "needs tests/run"]
fn nothing_in_a_proof_shapes_the_request_to_sts() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let with = |field: &str, value: &str| {
        rig.join_with(&server, |challenge| {
            let mut proof = proof(rig.node, &challenge, &[]);
            proof["Sts"][field] = value.into();
            proof
        })
    };
    for field in ["AccessKeyId", "Date", "Signature", "SessionToken"] {
        for value in ["", "a, SignedHeaders=host", "a\r\nHost: elsewhere", "ééééé", &"a".repeat(9000)] {
            with(field, value).is_refused(403, "bad-proof");
        }
    }
    with("Region", "elsewhere.test/").is_refused(403, "foreign-machine");
    for body in ["", "null", "{}", r#"{"Document": 1}"#, r#"{"Document": "!"}"#, r#"{"Document": "", "Sts": {}}"#] {
        rig.send_unchallenged(&server, body).is_refused(403, "bad-proof");
    }
    assert_eq!(rig.cloud.calls(STS), 0);

    let elsewhere = Mock::start(|_| MockReply::new(500, ""));
    with("StsUrl", &elsewhere.url).token();
    assert!(elsewhere.requests().is_empty());
}

#[test]
#[ignore = "needs tests/run"]
fn only_an_instance_identity_role_of_our_account_is_a_machine() {
    let rig = need!(Rig::new());
    let (server, ours, id) = (rig.server(&[]), rig.node.arn(), rig.node.id());
    for arn in [
        format!("arn:aws:sts::{ACCOUNT}:assumed-role/nodes/{id}"),
        format!("arn:aws:iam::{ACCOUNT}:user/assumed-role/aws:ec2-instance/{id}"),
        format!("arn:aws:sts::{ACCOUNT}:assumed-role/aws:ec2-instance/i-0/{id}"),
        format!("arn:aws:sts::{ACCOUNT}:assumed-role/aws:ec2-instance/i-*"),
        format!("arn:aws:sts::{ACCOUNT}:federated-user/{id}"),
        ours.replace("arn:aws:", "arn:aws-cn:"),
    ] {
        rig.alter(STS, move |_, _| cloud::caller_identity(&arn));
        assert_has(&rig.join(&server).is_refused(403, "foreign-machine"), "not an instance identity role");
    }
    rig.replace(STS, ACCOUNT, "999999999999");
    assert_has(&rig.join(&server).is_refused(403, "foreign-machine"), "999999999999");
    assert_has(&server.logs("999999999999"), &format!("aws:{id}"));
    assert_eq!(rig.cloud.calls(EC2), 0);

    rig.replace(STS, "arn:aws:sts:", "arn:aws:iam:");
    rig.join(&server).token();
}

#[test]
#[ignore = "needs tests/run"]
fn a_node_in_another_region_is_refused_for_good() {
    let rig = need!(Rig::new());
    let server = rig.server(&["--aws-region=us-east-2"]);
    let log = rig.client(&server, &[]).finish().ends(3, "foreign-machine").stderr;
    assert!(log.contains("eu-west-1") && log.contains("us-east-2"), "{log}");
}

#[test]
#[ignore = "needs tests/run"]
fn only_a_verdict_on_the_signature_is_final() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    for (code, message, status, reason) in [
        ("InvalidClientTokenId", "The security token included in the request is invalid.", 403, "bad-signature"),
        ("SignatureDoesNotMatch", "No match.\n\nThe Canonical String should have been TOKEN", 403, "bad-signature"),
        ("SignatureDoesNotMatch", "Signature expired: 20200101T000000Z is now earlier", 409, "stale-proof"),
        ("SignatureDoesNotMatch", "Signature not yet current: 20990101T000000Z is still later", 409, "stale-proof"),
        ("ExpiredToken", "The security token included in the request is expired", 409, "stale-proof"),
        ("AccessDenied", "No VPC endpoint policy allows it", 503, "unavailable"),
    ] {
        rig.alter(STS, move |_, _| sts_error(403, code, message));
        let said = rig.join(&server).is_refused(status, reason);
        assert!(said.contains(code) && !said.contains("TOKEN"), "{said}");
    }
}

#[test]
#[ignore = "needs tests/run"]
fn the_node_signs_for_the_servers_own_sts_endpoint() {
    let rig = need!(Rig::new());
    let mut command = rig.server_command(&[]);
    let url = format!("http://localhost:{}/sts", rig.cloud.0.address.port());
    let server = Server::ready(command.env("AWS_ENDPOINT_URL_STS", url));
    rig.client(&server, &[]).finish().succeeds();
    assert_eq!((rig.requests_for(STS)[0].path.as_str(), rig.requests_for(EC2)[0].path.as_str()), ("/sts/", "/"));
}
