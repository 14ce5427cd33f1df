//! The server's own credentials. Each origin hands out the keys of another instance number.

use std::time::{Duration, SystemTime};

use node_authorizer::base::time::rfc3339;

use super::cloud::{Instance, MASTER, ROLE_PATH};
use super::rig::*;
use crate::support::*;

const ASSUME: &str = "AssumeRoleWithWebIdentity";
const ROLE: &str = "arn:aws:iam::123456789012:role/node-authorizer";

fn last_signer(rig: &Rig) -> u32 {
    Instance::signer_of(rig.requests_for(EC2).last().unwrap()).0
}

fn ending_soon(number: u32) -> Value {
    let mut credentials = Instance(number).credentials();
    credentials["Expiration"] = rfc3339(SystemTime::now() + Duration::from_secs(3)).into();
    credentials
}

fn assumed_role(credentials: &Value) -> MockReply {
    let names = ["AccessKeyId", "SecretAccessKey", "Token", "Expiration"];
    let fields = names.map(|name| format!("<{name}>{}</{name}>", credentials[name].as_str().unwrap()));
    let fields = fields.concat().replace("Token>", "SessionToken>");
    let result = format!("<{ASSUME}Result><Credentials>{fields}</Credentials></{ASSUME}Result>");
    MockReply::new(200, format!("<{ASSUME}Response>{result}</{ASSUME}Response>"))
}

#[test]
#[ignore = "needs tests/run"]
fn the_origins_are_tried_in_the_sdks_order_and_each_is_asked_once() {
    let rig = need!(Rig::new());
    rig.alter(ASSUME, |_, _| assumed_role(&Instance(2).credentials()));
    let agent = Mock::start(|_| MockReply::json(200, &Instance(3).credentials()));
    let mut command = rig.server_command(&[]);
    command.envs([
        ("AWS_ACCESS_KEY_ID", "ASIA1"),
        ("AWS_SECRET_ACCESS_KEY", "secret-key-1"),
        ("AWS_SESSION_TOKEN", "session/token+1="),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", &rig.lab.write("token", "a.b.c")),
        ("AWS_ROLE_ARN", ROLE),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &format!("{}/v1/credentials?id=1", agent.url)),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN", "Basic agent"),
    ]);
    for (signer, variable) in [
        (1, "AWS_ACCESS_KEY_ID"),
        (2, "AWS_WEB_IDENTITY_TOKEN_FILE"),
        (3, "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
        (MASTER, "AWS_ROLE_ARN"),
    ] {
        let server = Server::ready(&mut command);
        rig.join(&server).token();
        rig.join(&server).token();
        assert_eq!(last_signer(&rig), signer);
        command.env_remove(variable);
    }
    let (assumed, fetched) = (rig.requests_for(ASSUME), agent.requests());
    assert_eq!((assumed.len(), fetched.len(), rig.requests_for(ROLE_PATH).len()), (1, 1, 1));
    assert_eq!((assumed[0].fields()["RoleArn"].as_str(), assumed[0].header("authorization")), (ROLE, ""));
    assert_eq!((fetched[0].query.as_str(), fetched[0].header("authorization")), ("id=1", "Basic agent"));
}

#[test]
#[ignore = "needs tests/run"]
fn a_refresh_reads_the_token_file_again() {
    let rig = need!(Rig::new());
    rig.alter(ASSUME, |request, _| assumed_role(&ending_soon(request.fields()["WebIdentityToken"].parse().unwrap())));
    let agent =
        Mock::start(|request| MockReply::json(200, &ending_soon(request.header("authorization").parse().unwrap())));
    let file = rig.lab.write("token", "1\n");
    for variables in [
        [("AWS_WEB_IDENTITY_TOKEN_FILE", file.as_str()), ("AWS_ROLE_ARN", ROLE)],
        [("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &file), ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &agent.url)],
    ] {
        let server = Server::ready(rig.server_command(&[]).envs(variables));
        for number in [1, 2] {
            rig.lab.write("token", format!("{number}\n"));
            until("the new token's credentials sign", || {
                rig.join(&server).token();
                last_signer(&rig) == number
            });
        }
    }
}

#[test]
#[ignore = "needs tests/run"]
fn credentials_that_ec2_refuses_are_fetched_again() {
    let rig = need!(Rig::new());
    rig.replace(ROLE_PATH, "secret-key", "revoked-key");
    let server = Server::listening(&mut rig.server_command(&[]));
    server.logs("AuthFailure");
    rig.lab.await_unreadiness(&server, "the aws source");
    assert_has(&rig.join(&server).is_refused(503, "unavailable"), "AuthFailure");
    rig.restore();
    until("a join succeeds", || rig.join(&server).status == 200);
}

#[test]
#[ignore = "needs tests/run"]
fn a_failing_origin_is_named_and_no_other_is_tried() {
    let rig = need!(Rig::new());
    let token = "jwt".repeat(200);
    let mut command = rig.server_command(&[]);
    command.env("AWS_WEB_IDENTITY_TOKEN_FILE", rig.lab.write("token", &token));
    command.start().wait().ends(2, "$AWS_ROLE_ARN");
    rig.server_command(&[]).env("AWS_ACCESS_KEY_ID", "ASIA1").start().wait().ends(2, "$AWS_SECRET_ACCESS_KEY");

    rig.alter(ASSUME, move |_, _| sts_error(400, "InvalidIdentityToken", &format!("Cannot read {token}")));
    let server = Server::listening(command.env("AWS_ROLE_ARN", ROLE));
    rig.lab.await_unreadiness(&server, "the aws source");
    let said = rig.join(&server).is_refused(503, "unavailable");
    assert!(said.contains("the web identity: STS answered InvalidIdentityToken") && !said.contains("jwt"), "{said}");
    assert!(rig.requests_for(ROLE_PATH).is_empty());
}

#[test]
#[ignore = "needs tests/run"]
fn an_endpoint_with_a_private_ca_needs_aws_ca_bundle_or_else_ssl_cert_file() {
    let rig = need!(Rig::new());
    let ec2 = rig.cloud.0.remote(&rig.lab, Duration::ZERO);
    let (right, wrong) = (rig.lab.file("ca.pem"), rig.cluster.file("ca.pem"));
    for (bundle, file, status) in [("", "", 503), (&right, &wrong, 200), ("", &right, 200), (&wrong, &right, 503)] {
        let mut command = rig.server_command(&[]);
        command.envs([("AWS_ENDPOINT_URL_EC2", ec2.url.as_str()), ("AWS_CA_BUNDLE", bundle), ("SSL_CERT_FILE", file)]);
        assert_eq!(rig.join(&Server::ready(&mut command)).status, status, "{bundle} {file}");
    }
    rig.server_command(&[]).env("SSL_CERT_FILE", "/nonexistent").finish().ends(2, "$SSL_CERT_FILE");
}

#[test]
#[ignore = "needs tests/run"]
fn the_systems_own_bundle_can_be_the_ssl_cert_file() {
    let rig = need!(Rig::new());
    let system = need!(
        std::fs::read_to_string("/etc/ssl/certs/ca-certificates.crt").map_err(|_| "needs ca-certificates".to_owned())
    );
    let ec2 = rig.cloud.0.remote(&rig.lab, Duration::ZERO);
    let bundle = rig.lab.write("bundle.pem", system + &rig.lab.read("ca.pem"));
    let mut command = rig.server_command(&[]);
    rig.join(&Server::ready(command.env("AWS_ENDPOINT_URL_EC2", &ec2.url).env("SSL_CERT_FILE", bundle))).token();
}
