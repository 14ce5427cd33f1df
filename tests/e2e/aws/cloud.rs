//! An AWS in which all goes well: metadata, STS and EC2 for any number of instances, on one port.
//! It checks no signature. Every instance has 127.0.0.1 as the primary address of its second interface.

use std::net::Ipv4Addr;

use crate::support::*;

pub const ACCOUNT: &str = "123456789012";
pub const REGION: &str = "eu-west-1";
pub const VPC: &str = "vpc-0a1b2c3d";
/// A secondary address, as the VPC CNI gives to a pod.
pub const POD_ADDRESS: &str = "172.16.0.9";
pub const PUBLIC_ADDRESS: &str = "203.0.113.9";
pub const PUBLIC_NAME: &str = "ec2-203-0-113-9.eu-west-1.compute.amazonaws.com";
/// The number of the instance on which the server runs.
pub const MASTER: u32 = 0xff_ffff;
pub const ROLE_PATH: &str = "/meta-data/iam/security-credentials/masters";
const METADATA_TOKEN: &str = "metadata-session-token";
const MAC: &str = "06:f1:54:16:9d:46";

/// The smaller of EC2's two limits on DescribeInstances, which applies to a call with neither a filter nor pages.
const BUCKET_SIZE: f64 = 50.0;
const REFILLS_PER_SECOND: f64 = 10.0;
/// What [`action`] calls a DescribeInstances with `DryRun`.
pub const DRY_RUN: &str = "DryRun";

pub struct Cloud(pub Mock);

/// Instances have numbers below [`MASTER`].
#[derive(Clone, Copy)]
pub struct Instance(pub u32);

impl Cloud {
    pub fn start() -> Self {
        Self::altered(|_, reply| reply)
    }

    /// `alter` gets each request with its usual reply, and returns the reply to send.
    pub fn altered(alter: impl Fn(&MockRequest, MockReply) -> MockReply + Send + Sync + 'static) -> Self {
        let take_token = Mock::bucket(BUCKET_SIZE, REFILLS_PER_SECOND);
        Self(Mock::start(move |request| {
            let usual = match action(request).as_str() {
                "GetCallerIdentity" => caller_identity(&Instance::signer_of(request).arn()),
                "DescribeInstances" if !take_token() => ec2_error(503, "RequestLimitExceeded"),
                "DescribeInstances" => instances(&Instance::asked_for(request), ""),
                DRY_RUN => ec2_error(412, "DryRunOperation"),
                _ => metadata(request),
            };
            alter(request, usual)
        }))
    }

    /// With `--authorizer aws`, the server needs no flag beside these.
    pub fn server_environment(&self) -> Vec<(&'static str, String)> {
        vec![("METADATA_URL", self.metadata_url(Instance(MASTER))), ("AWS_ENDPOINT_URL", self.0.url.clone())]
    }

    pub fn client_environment(&self, node: Instance) -> Vec<(&'static str, String)> {
        vec![("METADATA_URL", self.metadata_url(node))]
    }

    pub fn metadata_url(&self, instance: Instance) -> String {
        format!("{}/{}", self.0.url, instance.0)
    }

    /// Such as `DescribeInstances`, with those that were throttled.
    pub fn calls(&self, name: &str) -> usize {
        self.0.requests().iter().filter(|request| action(request) == name).count()
    }
}

impl Instance {
    pub fn id(self) -> String {
        format!("i-{:017x}", self.0)
    }

    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::from(10 << 24 | self.0)
    }

    pub fn name(self) -> String {
        format!("{}.{REGION}.compute.internal", self.host())
    }

    pub fn arn(self) -> String {
        format!("arn:aws:sts::{ACCOUNT}:assumed-role/aws:ec2-instance/{}", self.id())
    }

    pub fn credentials(self) -> Value {
        json!({
            "Code": "Success",
            "AccessKeyId": format!("ASIA{}", self.0),
            "SecretAccessKey": format!("secret-key-{}", self.0),
            "Token": format!("session/token+{}=", self.0),
            "Expiration": "2199-01-01T00:00:00Z",
        })
    }

    pub fn document(self) -> Value {
        json!({"accountId": ACCOUNT, "region": REGION, "instanceId": self.id(), "privateIp": self.address()})
    }

    pub fn signer_of(request: &MockRequest) -> Self {
        let key = request.header("authorization").split(['=', '/']).nth(1).unwrap_or_default();
        Self(key.trim_start_matches("ASIA").parse().unwrap_or(MASTER))
    }

    pub fn asked_for(request: &MockRequest) -> Vec<Self> {
        let fields = request.fields();
        if fields.get("Filter.1.Name").is_some_and(|name| name == "private-dns-name") {
            let host = fields["Filter.1.Value.1"].split('.').next().unwrap();
            let address = host.trim_start_matches("ip-").replace('-', ".").parse::<Ipv4Addr>();
            return address.iter().map(|address| Self(address.to_bits() & MASTER)).collect();
        }
        let ids = fields.into_iter().filter(|(name, _)| name.starts_with("InstanceId."));
        ids.filter_map(|(_, id)| u32::from_str_radix(&id[2..], 16).ok().map(Self)).collect()
    }

    fn host(self) -> String {
        format!("ip-{}", self.address()).replace('.', "-")
    }

    /// About as large as a real one.
    fn reservation(self) -> String {
        let (id, name, address, cluster) = (self.id(), self.name(), self.address(), Lab::CLUSTER_NAME);
        let others = "\n                    <unread>a field that is not read</unread>".repeat(100);
        format!(
            "<item><ownerId>{ACCOUNT}</ownerId><instancesSet><item>\
             <instanceId>{id}</instanceId><instanceState><code>16</code><name>running</name></instanceState>\
             <privateDnsName>{name}</privateDnsName><privateIpAddress>{address}</privateIpAddress>\
             <placement><availabilityZone>{REGION}a</availabilityZone></placement><vpcId>{VPC}</vpcId>{others}\
             <iamInstanceProfile>\
             <arn>arn:aws:iam::{ACCOUNT}:instance-profile/nodes.{cluster}</arn></iamInstanceProfile>\
             <tagSet><item><key>KubernetesCluster</key><value>{cluster}</value></item>\
             <item><key>k8s.io/role/node</key><value>1</value></item></tagSet>\
             <ipAddress>{PUBLIC_ADDRESS}</ipAddress><dnsName>{PUBLIC_NAME}</dnsName>\
             <networkInterfaceSet><item><privateIpAddress>{address}</privateIpAddress></item>\
             <item><privateIpAddress>127.0.0.1</privateIpAddress><privateIpAddressesSet>\
             <item><privateIpAddress>127.0.0.1</privateIpAddress><primary>true</primary></item>\
             <item><privateIpAddress>{POD_ADDRESS}</privateIpAddress><primary>false</primary></item>\
             </privateIpAddressesSet><ipv6AddressesSet/></item></networkInterfaceSet>\
             </item></instancesSet></item>"
        )
    }
}

/// Empty for metadata.
pub fn action(request: &MockRequest) -> String {
    let mut fields = request.fields();
    if fields.contains_key("DryRun") { DRY_RUN.to_owned() } else { fields.remove("Action").unwrap_or_default() }
}

pub fn caller_identity(arn: &str) -> MockReply {
    let body = format!(
        "<GetCallerIdentityResponse xmlns=\"https://sts.amazonaws.com/doc/2011-06-15/\"><GetCallerIdentityResult>\
         <Arn>{arn}</Arn><Account>{ACCOUNT}</Account></GetCallerIdentityResult></GetCallerIdentityResponse>"
    );
    MockReply::new(200, body)
}

pub fn instances(instances: &[Instance], next_token: &str) -> MockReply {
    let reservations: String = instances.iter().map(|instance| instance.reservation()).collect();
    let body = format!(
        "<DescribeInstancesResponse xmlns=\"http://ec2.amazonaws.com/doc/2016-11-15/\">\
         <reservationSet>{reservations}</reservationSet><nextToken>{next_token}</nextToken></DescribeInstancesResponse>"
    );
    MockReply::new(200, body)
}

/// One unknown id fails the whole call.
pub fn not_found(unknown: &[Instance]) -> MockReply {
    let message = match &unknown.iter().map(|instance| instance.id()).collect::<Vec<_>>()[..] {
        [one] => format!("The instance ID '{one}' does not exist"),
        several => format!("The instance IDs '{}' do not exist", several.join(", ")),
    };
    ec2_error_saying(400, "InvalidInstanceID.NotFound", &message)
}

pub fn ec2_error(status: u16, code: &str) -> MockReply {
    ec2_error_saying(status, code, "No.")
}

fn ec2_error_saying(status: u16, code: &str, message: &str) -> MockReply {
    let error = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
    MockReply::new(status, format!("<Response><Errors>{error}</Errors></Response>"))
}

/// IMDSv2 of instance N, under `/N/`.
pub fn metadata(request: &MockRequest) -> MockReply {
    let Some((number, item)) = request.path[1..].split_once("/latest") else { return MockReply::new(404, "") };
    let instance = Instance(number.parse().unwrap());
    if item == "/api/token" {
        let seconds = request.header("x-aws-ec2-metadata-token-ttl-seconds").parse().unwrap_or(0);
        let is_valid = request.method == "PUT" && (1..=21600).contains(&seconds);
        return if is_valid { MockReply::new(200, METADATA_TOKEN) } else { MockReply::new(400, "") };
    }
    if request.header("x-aws-ec2-metadata-token") != METADATA_TOKEN {
        return MockReply::new(401, "");
    }
    let body = match item {
        "/dynamic/instance-identity/document" => instance.document().to_string(),
        // Of the real size. A server that asks STS does not read it.
        "/dynamic/instance-identity/rsa2048" => format!("{}\n", "A".repeat(76)).repeat(20),
        "/meta-data/identity-credentials/ec2/security-credentials/ec2-instance" => instance.credentials().to_string(),
        "/meta-data/local-hostname" => format!("{}.dhcp.example other.example", instance.host()),
        "/meta-data/mac" => MAC.to_owned(),
        "/meta-data/iam/security-credentials/" if instance.0 == MASTER => "masters".to_owned(),
        ROLE_PATH if instance.0 == MASTER => instance.credentials().to_string(),
        _ if item == format!("/meta-data/network/interfaces/macs/{MAC}/vpc-id") => VPC.to_owned(),
        _ => return MockReply::new(404, ""),
    };
    MockReply::new(200, body)
}
