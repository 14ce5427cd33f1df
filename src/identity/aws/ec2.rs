//! Calling DescribeInstances.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::api::{Api, Fault, USUAL_RETRIES};
use super::batch::Answer;
use super::credentials::CredentialProvider;
use super::description::Description;
use super::ids::{InstanceId, VpcId};
use super::sigv4::{self, DATE_HEADER, TOKEN_HEADER};
use super::xml;
use crate::base::time::Deadline;
use crate::identity::cloud::Denied;
use crate::net::{Reply, TooLarge, encode, form};
use crate::protocol::NodeName;

/// A page may be empty and still have a next one, so the number of instances does not bound the pages.
const MAX_PAGES: usize = 50;
/// The least time from one call for a batch to the next. EC2 refills its smaller bucket at ten calls a second.
const CALL_SPACING: Duration = Duration::from_millis(100);

pub struct Ec2 {
    pub api: Api,
    pub credentials: CredentialProvider,
}

impl Ec2 {
    /// The running instance with this private DNS name. Two VPCs can have the same name, but one VPC cannot.
    pub fn find_by_name(&self, name: &NodeName, vpc: &VpcId, deadline: Deadline) -> Result<Option<Description>> {
        let filters = form(&[
            ("Filter.1.Name", "private-dns-name"),
            ("Filter.1.Value.1", name.as_str()),
            ("Filter.2.Name", "vpc-id"),
            ("Filter.2.Value.1", vpc.as_str()),
            ("Filter.3.Name", "instance-state-name"),
            ("Filter.3.Value.1", "running"),
        ]);
        let found = self.read_pages(&filters, USUAL_RETRIES, deadline)?;
        Ok(found.map_err(|fault| self.explain(&fault))?.pop())
    }

    /// A dry run always fails. Its error code says whether the real call would have been allowed.
    pub fn check_access(&self, deadline: Deadline) -> Result<()> {
        match self.call("DryRun=true&MaxResults=5", USUAL_RETRIES, deadline)? {
            Err(fault) if fault.code != "DryRunOperation" => Err(self.explain(&fault)),
            _ => Ok(()),
        }
    }

    /// Asks by `InstanceId.N`, because a call with only filters can fail while any zone is disrupted. A single bad id
    /// fails such a call for all, so this narrows the failure down and asks again for the other ids.
    pub fn describe_each(&self, ids: &[InstanceId], deadline: Deadline) -> Vec<Answer<Option<Description>>> {
        let mut answers = vec![Ok(None); ids.len()];
        // Each group holds positions in `ids`.
        let mut groups = vec![(0..ids.len()).collect::<Vec<_>>()];
        let mut next_call = Deadline::after(Duration::ZERO);
        while let Some(mut group) = groups.pop() {
            deadline.pause(next_call.left());
            next_call = Deadline::after(CALL_SPACING);
            let asked = group.iter().zip(1..).map(|(index, number)| format!("InstanceId.{number}={}", ids[*index]));
            let can_split = group.len() > 1;
            let retries = if can_split { 0 } else { USUAL_RETRIES };
            let error = match self.read_pages(&asked.collect::<Vec<_>>().join("&"), retries, deadline) {
                Ok(Ok(found)) => {
                    for index in group {
                        answers[index] = Ok(found.iter().find(|described| described.id == ids[index]).cloned());
                    }
                    continue;
                }
                // The ids that are taken out keep the answer "no such instance".
                Ok(Err(fault)) if fault.code.starts_with("InvalidInstanceID.") => {
                    let before = group.len();
                    group.retain(|index| can_split && !mentions(&fault.message, &ids[*index]));
                    if group.len() < before {
                        groups.extend(Some(group).filter(|rest| !rest.is_empty()));
                        continue;
                    }
                    None
                }
                // An instance in a disrupted zone fails the call, and the error does not say which one it is.
                Ok(Err(fault)) if can_split && fault.is_server_error() => None,
                // Instances with hundreds of pod addresses each can overfill one reply.
                Err(error) if can_split && error.is::<TooLarge>() => None,
                Ok(Err(fault)) => Some(self.explain(&fault)),
                Err(error) => Some(error),
            };
            match error {
                Some(error) => group.into_iter().for_each(|index| answers[index] = Err(format!("{error:#}"))),
                None => groups.extend([group.split_off(group.len() / 2), group]),
            }
        }
        answers
    }

    fn read_pages(
        &self,
        parameters: &str,
        retries: u32,
        deadline: Deadline,
    ) -> Result<Result<Vec<Description>, Fault>> {
        let (mut found, mut page) = (Vec::new(), String::new());
        for _ in 0..MAX_PAGES {
            let reply = match self.call(&format!("{parameters}{page}"), retries, deadline)? {
                Ok(reply) => reply,
                Err(fault) => return Ok(Err(fault)),
            };
            let document = xml::parse(&reply).context("EC2")?;
            let root = document.root_element();
            ensure!(root.tag_name().name() == "DescribeInstancesResponse", "EC2's reply is not a list of instances");
            found.append(&mut Description::all_in(root));
            match xml::text(root, "nextToken") {
                "" => return Ok(Ok(found)),
                token => page = format!("&NextToken={}", encode(token)),
            }
        }
        bail!("EC2's reply goes on for over {MAX_PAGES} pages")
    }

    fn call(&self, parameters: &str, retries: u32, deadline: Deadline) -> Result<Result<Reply, Fault>> {
        let form = format!("Action=DescribeInstances&Version=2016-11-15&{parameters}");
        let credentials = self.credentials.get(deadline)?;
        let date = sigv4::timestamp(SystemTime::now());
        let mut headers = vec![(DATE_HEADER, date.as_str())];
        headers.extend(credentials.token.as_ref().map(|token| (TOKEN_HEADER, token.expose())));
        let request = self.api.endpoint.request(&headers, &form);
        let signature = request.signature(&credentials.secret_access_key);
        let authorization = request.authorization(&credentials.access_key_id, &signature);
        headers.push(("Authorization", &authorization));
        self.api.post(&headers, &form, retries, deadline)
    }

    fn explain(&self, fault: &Fault) -> anyhow::Error {
        let remedy = match fault.code.as_str() {
            "UnauthorizedOperation" | "AccessDenied" => "allow them ec2:DescribeInstances",
            "AuthFailure" | "RequestExpired" | "ExpiredToken" | "InvalidClientTokenId" | "SignatureDoesNotMatch" => {
                "check them, and its clock"
            }
            _ => return anyhow!("EC2 answered {fault}"),
        };
        // The role may have been replaced, or its sessions revoked, so new credentials could work.
        self.credentials.forget();
        let origin = self.credentials.origin();
        Denied(format!("EC2 answered {fault}; the server has its credentials from {origin}: {remedy}")).into()
    }
}

/// Whether a message such as `The instance IDs 'i-1, i-2' do not exist` names this id.
fn mentions(message: &str, id: &InstanceId) -> bool {
    message.split([' ', ',', '\'', '"']).any(|word| word == id.as_str())
}
