//! Which instances belong to the cluster. Nothing here does I/O.

use super::document::Document;
use super::ec2::Description;
use super::ids::{Account, ProfileName, Region, VpcId};
use crate::identity::Machine;
use crate::identity::cloud::{Marks, Tag};
use crate::protocol::{Reason, Refusal};

const KOPS_MASTER_ROLES: [&str; 4] = ["control-plane", "master", "apiserver", "etcd"];
const CLUSTER_API_ROLE_TAG: &str = "sigs.k8s.io/cluster-api-provider-aws/role";

pub struct Policy {
    pub account: Account,
    pub region: Region,
    pub vpc: VpcId,
    pub cluster: String,
    pub cluster_tag: String,
    /// `None` unless `verify-iam-profile` is on.
    pub profile: Option<ProfileName>,
    pub name_by_instance_id: bool,
}

impl Policy {
    /// Before the look-up, so that a stranger costs no call to EC2.
    pub fn check_origin(&self, proven: &Document) -> Result<(), Refusal> {
        expect("account", proven.account.as_str(), self.account.as_str())?;
        expect("region", proven.region.as_str(), self.region.as_str())
    }

    pub fn admit(&self, described: Option<Description>) -> Result<Machine, Refusal> {
        let Some(Description { id, owner, vpc, profile_arn, mut instance }) = described else {
            return Err(Reason::NotInCluster.because(format!("EC2 shows no such instance in {} yet", self.region)));
        };
        expect("account", &owner, self.account.as_str())?;
        expect("VPC", &vpc, self.vpc.as_str())?;
        if let Some(wanted) = &self.profile {
            expect("instance profile", self.profile_name(&profile_arn), wanted.as_str())?;
        }
        if self.name_by_instance_id {
            instance.name = id.to_string();
        }
        let members = vec![
            Tag::with_value(&self.cluster_tag, &self.cluster),
            Tag::with_any_value(format!("kubernetes.io/cluster/{}", self.cluster)),
        ];
        let mut masters = KOPS_MASTER_ROLES.map(|role| Tag::with_any_value(format!("k8s.io/role/{role}"))).to_vec();
        masters.push(Tag::with_value(CLUSTER_API_ROLE_TAG, "control-plane"));
        let bastions =
            vec![Tag::with_any_value("k8s.io/role/bastion"), Tag::with_value(CLUSTER_API_ROLE_TAG, "bastion")];
        instance.into_machine(&Marks { members, masters, bastions })
    }

    /// The name of one of our account's profiles, whatever its path. Any other ARN stays whole.
    fn profile_name<'a>(&self, arn: &'a str) -> &'a str {
        let ours = format!("arn:{}:iam::{}:instance-profile/", self.region.partition().name, self.account);
        arn.strip_prefix(&ours).and_then(|path| path.rsplit('/').next()).unwrap_or(arn)
    }
}

/// A wrong value is final. A missing one may only be late.
fn expect(what: &str, found: &str, wanted: &str) -> Result<(), Refusal> {
    match found {
        "" => Err(Reason::NotInCluster.because(format!("EC2 shows no {what} for the instance; it needs {wanted}"))),
        _ if found != wanted => {
            Err(Reason::ForeignMachine.because(format!("the instance's {what} is {found}, not {wanted}")))
        }
        _ => Ok(()),
    }
}
