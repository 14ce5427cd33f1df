//! A join against moto with signature checking on: a judge of our requests that shares no code with us.

use node_authorizer::base::time::Deadline;
use node_authorizer::net::{Http, form};

use super::cloud::{ACCOUNT, REGION};
use super::rig::*;
use crate::support::*;

const POLICY: &str = r#"{"Version": "2012-10-17",
    "Statement": [{"Effect": "Allow", "Action": "ec2:DescribeInstances", "Resource": "*"}]}"#;

struct Moto {
    http: Http,
    _process: Background,
}

impl Moto {
    fn start(program: &std::path::Path) -> Self {
        let process =
            tool(program, &["--host=127.0.0.1", "--port=0"]).env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false").start();
        let line = process.logs("Running on http://127.0.0.1:");
        let url = line.split_whitespace().find(|word| word.starts_with("http://")).unwrap();
        Self { http: Http::local(url.parse().unwrap()).unwrap(), _process: process }
    }

    /// Before checking is on, the header only says which service and region are meant.
    fn call(&self, service: &str, action: &str, fields: &[(&str, &str)]) -> String {
        let version = match service {
            "ec2" => "2016-11-15",
            "iam" => "2010-05-08",
            _ => "2011-06-15",
        };
        let body = form(&[&[("Action", action), ("Version", version)], fields].concat());
        let scope = format!("AWS4-HMAC-SHA256 Credential=setup/20200101/{REGION}/{service}/aws4_request, Signature=0");
        let call = self.http.call("POST", "/").header("Authorization", &scope);
        let reply = call.body("application/x-www-form-urlencoded", body.as_bytes()).once(Deadline::after(PATIENCE));
        reply.unwrap().success().unwrap().text().unwrap().to_owned()
    }

    fn check_signatures(&self) {
        let call = self.http.call("POST", "/moto-api/reset-auth").body("text/plain", b"0");
        call.once(Deadline::after(PATIENCE)).unwrap().success().unwrap();
    }
}

fn field(xml: &str, name: &str) -> String {
    let document = roxmltree::Document::parse(xml).unwrap();
    let found = document.descendants().find(|node| node.tag_name().name() == name);
    found.and_then(|node| node.text()).unwrap_or_else(|| panic!("no {name} in {xml}")).to_owned()
}

#[test]
#[ignore = "needs tests/run"]
fn a_node_joins_and_each_wrong_key_is_caught() {
    let (rig, moto) = (need!(Rig::new()), Moto::start(&need!(program("moto_server"))));
    let vpc = field(&moto.call("ec2", "CreateVpc", &[("CidrBlock", "127.0.0.0/16")]), "vpcId");
    let subnet =
        field(&moto.call("ec2", "CreateSubnet", &[("VpcId", &vpc), ("CidrBlock", "127.0.0.0/24")]), "subnetId");
    let profile = format!("nodes.{}", Lab::CLUSTER_NAME);
    moto.call("iam", "CreateInstanceProfile", &[("InstanceProfileName", &profile)]);
    let launch = [
        ("ImageId", "ami-12345678"),
        ("MinCount", "1"),
        ("MaxCount", "1"),
        ("SubnetId", &subnet),
        ("PrivateIpAddress", "127.0.0.1"),
        ("IamInstanceProfile.Name", &profile),
        ("TagSpecification.1.ResourceType", "instance"),
        ("TagSpecification.1.Tag.1.Key", "KubernetesCluster"),
        ("TagSpecification.1.Tag.1.Value", Lab::CLUSTER_NAME),
    ];
    let id = field(&moto.call("ec2", "RunInstances", &launch), "instanceId");

    let user = ("UserName", "server");
    moto.call("iam", "CreateUser", &[user]);
    moto.call("iam", "PutUserPolicy", &[user, ("PolicyName", "least"), ("PolicyDocument", POLICY)]);
    let key = moto.call("iam", "CreateAccessKey", &[user]);
    // Unlike AWS, moto lets anyone assume a role of any name, which stands in for EC2 here.
    let session_as = |role: &str| {
        let role = format!("arn:aws:iam::{ACCOUNT}:role/{role}");
        let session = moto.call("sts", "AssumeRole", &[("RoleArn", &role), ("RoleSessionName", &id)]);
        let [key, secret, token] = ["AccessKeyId", "SecretAccessKey", "SessionToken"].map(|name| field(&session, name));
        json!({"AccessKeyId": key, "SecretAccessKey": secret, "Token": token})
    };
    let (instance_identity, other_role) = (session_as("aws:ec2-instance"), session_as("nodes"));
    moto.check_signatures();

    let server_with = |secret_key: &str| {
        let mut command = rig.server_command(&["--aws-vpc", &vpc, "--feature=verify-iam-profile"]);
        command.env("AWS_ENDPOINT_URL", moto.http.base().to_string());
        Server::listening(
            command.env("AWS_ACCESS_KEY_ID", field(&key, "AccessKeyId")).env("AWS_SECRET_ACCESS_KEY", secret_key),
        )
    };
    let client_with = |credentials: &Value, server: &Server| {
        let credentials = credentials.clone();
        rig.alter("/ec2-instance", move |_, _| MockReply::json(200, &credentials));
        rig.client(server, &[])
    };
    let server = server_with(&field(&key, "SecretAccessKey"));
    server.logs("] ready");
    let mut forged = instance_identity.clone();
    forged["SecretAccessKey"] = "wrong".into();
    client_with(&forged, &server).finish().ends(3, "bad-signature");
    client_with(&other_role, &server).finish().ends(3, "not an instance identity role");
    let misconfigured = server_with("wrong");
    client_with(&instance_identity, &misconfigured).start().logs("AuthFailure");

    let name = format!("ip-127-0-0-1.{REGION}.compute.internal");
    client_with(&instance_identity, &server).finish().ends(0, &format!("authorized as {name}"));
    rig.cluster.redeem(&rig.lab.token(), &name);
}
