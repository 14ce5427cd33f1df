//! DescribeInstances.

use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail, ensure};
use roxmltree::Node;

use super::api::{Api, Fault};
use super::batch::Batcher;
use super::credentials::Provider;
use super::ids::{InstanceId, Region};
use super::sigv4::{self, DATE_HEADER, TOKEN_HEADER};
use super::xml;
use crate::base::time::Deadline;
use crate::identity::ProviderId;
use crate::identity::cloud::Instance;
use crate::net::{Reply, TooLarge, encode};

/// A page may be empty and still have a next one.
const MAX_PAGES: usize = 50;
const ADDRESS_PATHS: [&str; 5] = [
    "privateIpAddress",
    "ipv6Address",
    "networkInterfaceSet/item/privateIpAddress",
    "networkInterfaceSet/item/privateIpAddressesSet/item/privateIpAddress",
    "networkInterfaceSet/item/ipv6AddressesSet/item/ipv6Address",
];

pub struct Ec2(Batcher<Vec<Description>>);

struct Client {
    api: Api,
    credentials: Provider,
}

/// What EC2 does not show, or not yet, is empty.
#[derive(Clone)]
pub struct Description {
    pub id: InstanceId,
    pub owner: String,
    pub vpc: String,
    pub profile_arn: String,
    pub instance: Instance,
}

impl Ec2 {
    pub fn new(region: &Region, credentials: Provider) -> Result<Self> {
        let client = Client { api: Api::new("ec2", region)?, credentials };
        Batcher::start(Box::new(move |ids, deadline| client.describe_all(ids, deadline))).map(Self)
    }

    pub fn describe(&self, id: &InstanceId, deadline: Deadline) -> Result<Option<Description>> {
        let found = self.0.ask(id, deadline).context("cannot look the instance up")?;
        Ok(found.iter().find(|described| described.id == *id).cloned())
    }
}

impl Client {
    /// Instances with hundreds of pod addresses each can overfill one reply.
    fn describe_all(&self, ids: &[InstanceId], deadline: Deadline) -> Result<Vec<Description>> {
        match self.read_pages(ids, deadline) {
            Err(error) if error.is::<TooLarge>() && ids.len() > 1 => {
                let (first, second) = ids.split_at(ids.len() / 2);
                let mut found = self.describe_all(first, deadline)?;
                found.append(&mut self.describe_all(second, deadline)?);
                Ok(found)
            }
            outcome => outcome,
        }
    }

    /// By a filter, because one unknown id among `InstanceId.N` would fail the whole call.
    fn read_pages(&self, ids: &[InstanceId], deadline: Deadline) -> Result<Vec<Description>> {
        let values: String = ids.iter().zip(1..).map(|(id, number)| format!("&Filter.1.Value.{number}={id}")).collect();
        let query = format!("Action=DescribeInstances&Version=2016-11-15&Filter.1.Name=instance-id{values}");
        let (mut found, mut page) = (Vec::new(), String::new());
        for _ in 0..MAX_PAGES {
            let reply = self.call(&format!("{query}{page}"), deadline)?;
            let document = xml::parse(&reply).context("EC2")?;
            let root = document.root_element();
            ensure!(root.tag_name().name() == "DescribeInstancesResponse", "EC2's reply is not a list of instances");
            for reservation in xml::all(root, "reservationSet/item") {
                let instances = xml::all(reservation, "instancesSet/item").into_iter();
                let described = instances.filter_map(|instance| Description::read(reservation, instance));
                found.extend(described.filter(|described| ids.contains(&described.id)));
            }
            match xml::text(root, "nextToken") {
                "" => return Ok(found),
                token => page = format!("&NextToken={}", encode(token)),
            }
        }
        bail!("EC2's reply goes on for over {MAX_PAGES} pages")
    }

    fn call(&self, form: &str, deadline: Deadline) -> Result<Reply> {
        let credentials = self.credentials.get(deadline)?;
        let date = sigv4::timestamp(SystemTime::now());
        let mut headers = vec![(DATE_HEADER, date.as_str())];
        headers.extend(credentials.token.as_ref().map(|token| (TOKEN_HEADER, token.expose())));
        let request = self.api.endpoint.request(&headers, form);
        let signature = request.signature(&credentials.secret_access_key);
        let authorization = request.authorization(&credentials.access_key_id, &signature);
        headers.push(("Authorization", &authorization));
        self.api.post(&headers, form, deadline)?.map_err(|fault| self.explain(&fault))
    }

    fn explain(&self, fault: &Fault) -> anyhow::Error {
        let remedy = match fault.code.as_str() {
            "UnauthorizedOperation" | "AccessDenied" => "allow them ec2:DescribeInstances",
            "AuthFailure" | "RequestExpired" | "ExpiredToken" | "InvalidClientTokenId" => "check them, and its clock",
            _ => return anyhow!("EC2 answered {fault}"),
        };
        // The role may have been replaced, or its sessions revoked.
        self.credentials.forget();
        anyhow!("EC2 answered {fault}; the server has its credentials from {}: {remedy}", self.credentials.origin())
    }
}

impl Description {
    fn read(reservation: Node, item: Node) -> Option<Self> {
        let text = |path| xml::text(item, path).to_owned();
        let id = InstanceId::parse(&text("instanceId")).ok()?;
        let addresses = ADDRESS_PATHS.iter().flat_map(|path| xml::all(item, path));
        let tags = xml::all(item, "tagSet/item").into_iter();
        let instance = Instance {
            identity: id.identity(),
            name: text("privateDnsName"),
            provider_id: ProviderId {
                text: format!("aws:///{}/{id}", text("placement/availabilityZone")),
                is_same: |ours, theirs| {
                    theirs.starts_with("aws:") && ours.rsplit('/').next() == theirs.rsplit('/').next()
                },
                is_needed_by_kubelet: false,
            },
            state: text("instanceState/name"),
            addresses: addresses.filter_map(|address| address.text()?.parse().ok()).collect(),
            tags: tags.map(|tag| (xml::text(tag, "key").to_owned(), xml::text(tag, "value").to_owned())).collect(),
        };
        let owner = xml::text(reservation, "ownerId").to_owned();
        Some(Self { id, owner, vpc: text("vpcId"), profile_arn: text("iamInstanceProfile/arn"), instance })
    }
}
