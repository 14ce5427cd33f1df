//! What EC2 says of an instance, one thing wrong at a time, and then what Kubernetes says of its name.

use std::fs;

use super::cloud::{self, ACCOUNT, VPC};
use super::rig::*;
use crate::support::*;

const CLUSTER_TAG: &str = "<key>KubernetesCluster</key><value>test.example</value>";
const ROLE_TAG: &str = "<key>k8s.io/role/node</key><value>1</value>";

fn tag(key: &str, value: &str) -> String {
    format!("<key>{key}</key><value>{value}</value>")
}

#[test]
#[ignore = "needs tests/run"]
fn each_check_fails_alone_and_is_not_remembered() {
    let rig = need!(Rig::new());
    let (server, name) = (rig.server(&[]), rig.node.name());
    let (foreign, not_yet, master) = ((403, "foreign-machine"), (409, "not-in-cluster"), (403, "control-plane-name"));
    // Each row changes one thing in a reply that is accepted right afterwards, so only that can cause the refusal.
    for (from, to, (status, code)) in [
        ("<ownerId>1", "<ownerId>9", foreign),
        (VPC, "vpc-other", foreign),
        (VPC, "", not_yet),
        ("running", "pending", not_yet),
        ("running", "shutting-down", not_yet),
        (&rig.node.id(), "i-0ther", not_yet),
        (&name, "", not_yet),
        (CLUSTER_TAG, "", not_yet),
        (CLUSTER_TAG, &tag("KubernetesCluster", "other.example"), not_yet),
        (CLUSTER_TAG, &tag("kubernetes.io/cluster/test.example.other", "owned"), not_yet),
        (ROLE_TAG, &tag("k8s.io/role/master", "1"), master),
        (ROLE_TAG, &tag("k8s.io/role/control-plane", ""), master),
        (ROLE_TAG, &tag("k8s.io/role/scheduler", "1"), master),
        (ROLE_TAG, &tag("k8s.io/role/apiserver", "1"), master),
        (ROLE_TAG, &tag("sigs.k8s.io/cluster-api-provider-aws/role", "control-plane"), master),
        (ROLE_TAG, &tag("k8s.io/role/bastion", "1"), foreign),
        (ROLE_TAG, &tag("sigs.k8s.io/cluster-api-provider-aws/role", "bastion"), foreign),
        ("127.0.0.1", "127.0.0.2", (403, "address-mismatch")),
    ] {
        rig.replace(EC2, from, to);
        rig.join(&server).is_refused(status, code);
        rig.restore();
        assert_eq!(rig.join(&server).json()["Spec"]["NodeName"], name);
    }
    let log = server.log();
    let mut decisions = log.lines().filter(|line| line.contains("event=join"));
    assert!(decisions.all(|line| line.contains(&format!("aws:{}", rig.node.id()))), "{log}");
}

#[test]
#[ignore = "needs tests/run"]
fn either_cluster_tag_will_do() {
    let rig = need!(Rig::new());
    let server = rig.server(&["--cluster-tag=Team"]);
    rig.join(&server).is_refused(409, "not-in-cluster");
    for member in [tag("Team", "test.example"), tag("kubernetes.io/cluster/test.example", "owned")] {
        rig.replace(EC2, CLUSTER_TAG, &member);
        rig.join(&server).token();
    }
}

#[test]
#[ignore = "needs tests/run"]
fn an_ipv6_address_of_an_interface_counts() {
    let rig = need!(Rig::new());
    let mut server = rig.server(&["--listen=[::1]:0"]);
    server.url = format!("https://[::1]:{}", server.port);
    rig.client(&server, &[]).finish().ends(3, "address-mismatch");
    let addresses = "<ipv6AddressesSet><item><ipv6Address>::1</ipv6Address></item></ipv6AddressesSet>";
    rig.replace(EC2, "<ipv6AddressesSet/>", addresses);
    rig.client(&server, &[]).finish().succeeds();

    let among_others = |primary: &str| {
        let items = ["2001:db8::1", "::1"].map(|address| {
            format!(
                "<item><ipv6Address>{address}</ipv6Address><isPrimaryIpv6>{}</isPrimaryIpv6></item>",
                address == primary
            )
        });
        rig.replace(EC2, "<ipv6AddressesSet/>", &format!("<ipv6AddressesSet>{}</ipv6AddressesSet>", items.concat()));
        rig.client(&server, &["--dry-run"]).finish().code
    };
    assert_eq!(["::1", "2001:db8::1", "neither"].map(among_others), [Some(0), Some(3), Some(3)]);
}

/// The original expected a role's ARN where EC2 gives a profile's, so it refused every node.
#[test]
#[ignore = "needs tests/run"]
fn the_iam_check_compares_instance_profiles() {
    let rig = need!(Rig::new());
    let server = rig.server(&["--feature=verify-iam-profile"]);
    let arn = format!("arn:aws:iam::{ACCOUNT}:instance-profile/nodes.test.example");
    rig.join(&server).token();
    rig.replace(EC2, "instance-profile/", "instance-profile/some/path/");
    rig.join(&server).token();
    rig.replace(EC2, &arn, "");
    rig.join(&server).is_refused(409, "not-in-cluster");
    for other in [
        arn.replace("instance-profile", "role"),
        arn.replace(ACCOUNT, "999999999999"),
        arn.replace("nodes.", "other-nodes."),
        format!("{arn}/masters"),
    ] {
        rig.replace(EC2, &arn, &other);
        rig.join(&server).is_refused(403, "foreign-machine");
    }
    rig.join(&rig.server(&["--feature=verify-iam-profile", "--aws-iam-profile=masters"])).token();
    rig.join(&rig.server(&[])).token();
}

#[test]
#[ignore = "needs tests/run"]
fn a_used_name_goes_only_to_the_same_machine_and_only_once_its_kubelet_is_gone() {
    let mut rig = need!(Rig::new());
    let server = rig.server(&[]);
    for (ready, provider_id, internal_ip, is_granted) in [
        ("Unknown", "aws:///eu-west-1a/ID", "10.255.255.255", true),
        ("Unknown", "aws:///ID", "10.255.255.255", true),
        ("Unknown", "", "IP", true),
        ("True", "aws:///eu-west-1a/ID", "IP", false),
        ("False", "aws:///eu-west-1a/ID", "IP", false),
        ("Unknown", "aws:///eu-west-1a/i-0ther", "IP", false),
        ("Unknown", "", "10.255.255.255", false),
    ] {
        rig.node = any_instance();
        let (name, address) = (rig.node.name(), internal_ip.replace("IP", &rig.node.address().to_string()));
        let provider_id = provider_id.replace("ID", &rig.node.id());
        let addresses = json!([{"type": "InternalIP", "address": address}]);
        rig.cluster.add_node(&name, ready, json!({"providerID": provider_id, "addresses": addresses}));
        if !is_granted {
            rig.join(&server).is_refused(409, "name-in-use");
            rig.cluster.must("DELETE", &format!("/api/v1/nodes/{name}"), json!({}));
        }
        rig.join(&server).token();
    }
}

/// The server is told the account, VPC and tag of each recorded instance, and must read the rest.
#[test]
#[ignore = "needs tests/run"]
fn recorded_replies_are_read() {
    let (rig, folder) = (need!(Rig::new()), need!(samples("aws/api")));
    let mut outcomes = Vec::new();
    for file in fs::read_dir(folder).unwrap() {
        let xml = fs::read_to_string(file.unwrap().path()).unwrap();
        let document = roxmltree::Document::parse(&xml).unwrap();
        let first = |from: roxmltree::Node, name: &str| {
            let mut found = from.descendants().filter(|node| node.tag_name().name() == name);
            found.next().and_then(|node| node.text()).unwrap_or_default().to_owned()
        };
        let ids = document.descendants().filter(|node| node.tag_name().name() == "instanceId");
        for item in ids.map(|id| id.parent().unwrap()) {
            let field = |name| first(item, name);
            let (account, vpc, address) =
                (first(document.root(), "ownerId"), field("vpcId"), field("privateIpAddress"));
            let mut command = rig.server_command(&["--aws-account", &account, "--cluster-tag=Cluster"]);
            let server = Server::ready(command.env("AWS_VPC", if vpc.is_empty() { VPC } else { &vpc }));
            let arn = format!("arn:aws:sts::{account}:assumed-role/aws:ec2-instance/{}", field("instanceId"));
            let join = |xml: String| {
                let arn = arn.clone();
                rig.alter("/", move |request, _| match cloud::action(request).as_str() {
                    STS => cloud::caller_identity(&arn),
                    EC2 => MockReply::new(200, &xml),
                    _ => cloud::metadata(request),
                });
                rig.join(&server)
            };

            join(xml.clone()).is_refused(409, "not-in-cluster");
            let tags = format!("<tagSet><item>{}</item></tagSet><instanceId>", tag("Cluster", Lab::CLUSTER_NAME));
            let tagged = xml.replace("<instanceId>", &tags);
            let is_live = field("name") == "running" && !vpc.is_empty();
            if is_live {
                join(tagged.clone()).is_refused(403, "address-mismatch");
                let local = tagged.replace(&format!(">{address}<"), ">127.0.0.1<");
                let granted = join(local.clone());
                granted.token();
                assert_eq!(granted.json()["Spec"]["NodeName"], field("privateDnsName"));
                join(local.replace(&vpc, "vpc-other")).is_refused(403, "foreign-machine");
            } else {
                assert_has(
                    &join(tagged).is_refused(409, "not-in-cluster"),
                    if vpc.is_empty() { "VPC" } else { "not running" },
                );
            }
            outcomes.push(is_live);
        }
        if !xml.contains("<instanceId>") {
            rig.alter(EC2, move |_, _| MockReply::new(200, &xml));
            assert_has(&rig.join(&rig.server(&[])).is_refused(409, "not-in-cluster"), "no such instance");
        }
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}
