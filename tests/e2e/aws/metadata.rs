//! The metadata service, as the node and the server use it.

use std::net::TcpListener;
use std::process::Command;

use super::cloud::{self, ACCOUNT, Cloud, Instance, REGION, VPC};
use super::faults::at_first;
use super::rig::*;
use crate::support::*;

const NODE: Instance = Instance(0x0102);
const LINE: &str = "aws:i-00000000000000102 ip-10-0-1-2.eu-west-1.compute.internal\n";

fn identity(metadata_url: &str) -> Command {
    binary(&["identity", "--authorizer=aws", "--metadata-url", metadata_url])
}

#[test]
fn identity_prints_the_name_that_ec2_reports_whatever_the_dhcp_domain() {
    let cloud = Cloud::start();
    assert_eq!(identity(&cloud.metadata_url(NODE)).finish().succeeds().stdout, LINE);
    let virginia = Cloud::altered(|_, usual| MockReply::new(200, body_of(&usual).replace(REGION, "us-east-1")));
    assert_has(&identity(&virginia.metadata_url(NODE)).finish().succeeds().stdout, " ip-10-0-1-2.ec2.internal\n");
}

#[test]
fn the_clouds_variable_works_over_ipv6_and_the_flag_beats_it() {
    let (ipv6, cloud) = (Mock::start_at("[::1]:0", cloud::metadata), Cloud::start());
    let variable = ("AWS_EC2_METADATA_SERVICE_ENDPOINT", format!("{}/{}/", ipv6.url, NODE.0));
    let mut flagged = identity(&cloud.metadata_url(Instance(7)));
    flagged.envs([variable.clone()]).env("AWS_EC2_METADATA_DISABLED", "true");
    assert_has(&flagged.finish().succeeds().stdout, &Instance(7).id());
    assert!(ipv6.requests().is_empty());

    let mut command = binary(&["identity", "--authorizer=aws"]);
    assert_eq!(command.envs([variable]).env_remove("METADATA_URL").finish().succeeds().stdout, LINE);
    command.env("AWS_EC2_METADATA_DISABLED", "true").finish().ends(2, "AWS_EC2_METADATA_DISABLED");
}

#[test]
fn no_proxy_is_used_and_no_redirect_followed() {
    let elsewhere = Mock::start(|_| MockReply::new(500, ""));
    let cloud = Cloud::start();
    identity(&cloud.metadata_url(NODE)).env("HTTP_PROXY", &elsewhere.url).finish().succeeds();
    let target = elsewhere.url.clone();
    let redirecting = Mock::start(move |_| MockReply::new(307, "").header("Location", &target));
    identity(&redirecting.url).finish().ends(1, "307");
    assert!(elsewhere.requests().is_empty());
}

#[test]
fn passing_faults_are_retried_and_a_refused_token_is_renewed() {
    for (method, status, tokens) in
        [("GET", 404, 1), ("GET", 429, 1), ("GET", 503, 1), ("GET", 401, 2), ("PUT", 503, 2)]
    {
        let fault = at_first(1, MockReply::new(status, ""));
        let cloud =
            Cloud::altered(move |request, usual| if request.method == method { fault(request, usual) } else { usual });
        assert_eq!(identity(&cloud.metadata_url(NODE)).finish().succeeds().stdout, LINE);
        assert_eq!(cloud.0.requests().iter().filter(|request| request.method == "PUT").count(), tokens);
    }
}

#[test]
fn without_a_token_nothing_is_read() {
    for (status, complaint) in [(403, "turned off"), (405, "IMDSv2 is required")] {
        let service = Mock::start(move |_| MockReply::new(status, ""));
        identity(&service.url).finish().ends(1, complaint);
        assert!(service.requests().iter().all(|request| request.method == "PUT"));
    }
}

#[test]
fn a_token_that_never_comes_mentions_the_hop_limit() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    identity(&format!("http://{}", silent.local_addr().unwrap())).finish().ends(1, "hop limit");
}

#[test]
#[ignore = "needs tests/run"]
fn a_node_outlasts_malformed_metadata_and_shows_none_of_it() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    rig.alter("/ec2-instance", at_first(1, MockReply::new(200, r#""secret-key""#)));
    let log = rig.client(&server, &[]).finish().succeeds().stderr;
    assert!(log.contains("the instance identity credentials") && !log.contains("secret-key"), "{log}");
}

#[test]
#[ignore = "needs tests/run"]
fn a_dry_run_names_the_instance_and_writes_nothing() {
    let rig = need!(Rig::new());
    let server = rig.server(&[]);
    let run = rig.client(&server, &["--dry-run"]).finish();
    assert_has(&run.stdout, &format!("aws:{}", rig.node.id()));
    assert_has(&server.logs("event=dry-run"), "outcome=allowed");
    assert!(!rig.lab.has("bootstrap.kubeconfig"));
}

#[test]
#[ignore = "needs tests/run"]
fn the_server_asks_metadata_only_for_what_its_flags_leave_out() {
    let rig = need!(Rig::new());
    let flags = ["--aws-account", ACCOUNT, "--aws-region", REGION, "--aws-vpc", VPC];
    rig.server(&flags);
    // The access check at the start needs the role's credentials and a dry run at EC2, but nothing else.
    for request in rig.cloud.0.requests() {
        let is_for_credentials =
            request.path.ends_with("/api/token") || request.path.contains("/security-credentials/");
        assert!(is_for_credentials || cloud::action(&request) == cloud::DRY_RUN, "{}", request.path);
    }
    let server = rig.server(&["--aws-vpc=vpc-other"]);
    server.logs(&format!("account {ACCOUNT} in {REGION}, vpc-other"));
    rig.join(&server).is_refused(403, "foreign-machine");

    rig.alter("/api/token", |_, _| MockReply::new(403, ""));
    rig.server_command(&flags[..4]).start().wait().ends(1, "--aws-vpc");
}

#[test]
#[ignore = "needs tests/run"]
fn a_malformed_flag_stops_the_server() {
    let rig = need!(Rig::new());
    for (flag, value) in [
        ("--aws-account", "1234"),
        ("--aws-region", "eu-west-1a"),
        ("--aws-vpc", "subnet-0a"),
        ("--aws-iam-profile", "arn:aws:iam::123456789012:role/nodes"),
    ] {
        rig.server_command(&["--feature=verify-iam-profile", flag, value]).start().wait().ends(2, flag);
    }
}
