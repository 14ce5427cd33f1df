//! The server's half.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use log::info;
use serde_json::Value;

use super::arm::ResourceManager;
use super::chain::Chains;
use super::document::{Attested, Signed};
use super::environment::Environment;
use super::issuers::Issuers;
use super::login::{Login, Origin};
use super::metadata::Metadata;
use super::resource_id::{Name, ResourceId};
use super::{Proof, SOURCE, required};
use crate::base::retry::{AttemptError, OrRetry};
use crate::base::text::from_json;
use crate::base::time::Deadline;
use crate::identity::cloud::{Marks, Nonce, Tag};
use crate::identity::{Authorizer, AzureSettings, Challenge, Machine, ProofKind, Registration, ServerSettings};
use crate::inventory::Machines;
use crate::net::Http;
use crate::protocol::{Reason, Refusal};

const METADATA_TIMEOUT: Duration = Duration::from_secs(30);
const CLUSTER_API_TAG: &str = "sigs.k8s.io_cluster-api-provider-azure";

pub struct AzureAuthorizer {
    cluster_name: String,
    scope: Scope,
    chains: Chains,
    resource_manager: ResourceManager,
    marks: Marks,
}

/// Where the cluster's machines are.
struct Scope {
    cloud: &'static Environment,
    subscription: Name,
    group: Name,
}

impl AzureAuthorizer {
    pub fn new(settings: &ServerSettings) -> Result<Self, AttemptError> {
        let ServerSettings { azure, cluster_name, cluster_tag, .. } = settings;
        let chains = Issuers::from_environment().and_then(|issuers| Chains::new(azure, issuers)).or_stop()?;
        let origin = Origin::new(azure).or_stop()?;
        let principal = origin.read().or_stop()?;
        let metadata = Metadata::new(settings.metadata_url.as_ref()).or_stop()?;
        let scope = Scope::find(azure, principal.cloud(), &metadata)?;
        let http = scope.cloud.resource_manager().and_then(Http::public).or_stop()?;
        let login = Login::new(origin, principal, scope.cloud, metadata).or_stop()?;
        let Scope { cloud, subscription, group } = &scope;
        info!("accepting machines of the group {group} in the subscription {subscription} ({} cloud)", cloud.name);
        Ok(Self {
            cluster_name: cluster_name.clone(),
            scope,
            chains,
            resource_manager: ResourceManager::new(http, login),
            marks: Marks {
                members: vec![
                    Tag::with_value(tag_name(cluster_tag), cluster_name),
                    Tag::with_value(tag_name(&format!("{CLUSTER_API_TAG}_cluster_{cluster_name}")), "owned"),
                ],
                masters: vec![
                    Tag::with_any_value("k8s.io_role_control-plane"),
                    Tag::with_any_value("k8s.io_role_master"),
                    Tag::with_any_value("k8s.io_role_apiserver"),
                    Tag::with_any_value("k8s.io_role_etcd"),
                    Tag::with_value(format!("{CLUSTER_API_TAG}_role"), "control-plane"),
                ],
                bastions: vec![
                    Tag::with_any_value("k8s.io_role_bastion"),
                    Tag::with_value(format!("{CLUSTER_API_TAG}_role"), "bastion"),
                ],
            },
        })
    }

    fn look_up(&self, attested: &Attested, claimed: &str, registration: &Registration) -> Result<Machine, Refusal> {
        attested.check_fresh(Nonce::issued_for(registration)?, registration.now)?;
        let id = self.scope.confine(attested, claimed)?;
        let instance = self.resource_manager.instance(&id, &attested.vm_id, registration.deadline)?;
        instance.into_machine(&self.marks)
    }
}

impl Authorizer for AzureAuthorizer {
    fn proof_kind(&self) -> ProofKind {
        ProofKind::Fresh
    }

    fn challenge(&self, _: &[u8], _: &Machines) -> Result<Challenge, Refusal> {
        Nonce::issue(&self.cluster_name)
    }

    fn authorize(&self, registration: &Registration) -> Result<Machine, Refusal> {
        let proof: Proof = from_json(registration.document)
            .map_err(|error| Reason::BadProof.because(error.context("the request is not a proof from Azure")))?;
        let signed = Signed::open(&proof.document)?;
        let attested = signed.verify(self.scope.cloud, &self.chains, registration.now, registration.deadline)?;
        let identity = SOURCE.identity(&attested.vm_id);
        self.look_up(&attested, &proof.resource_id, registration).map_err(|refusal| refusal.of(&identity))
    }
}

impl Scope {
    /// The metadata service is asked only for what the flags and the identity leave open.
    fn find(
        flags: &AzureSettings,
        cloud: Option<&'static Environment>,
        metadata: &Metadata,
    ) -> Result<Self, AttemptError> {
        let cloud = flags.cloud.as_deref().or(cloud.map(|cloud| cloud.name));
        let given = [cloud, flags.subscription.as_deref(), flags.resource_group.as_deref()];
        let own =
            if given.contains(&None) { metadata.compute(Deadline::after(METADATA_TIMEOUT)) } else { Ok(Value::Null) };
        let own = own.context("outside Azure, give --azure-cloud, --azure-subscription and --azure-resource-group");
        Self::parse(given, &own.or_try_again()?).or_stop()
    }

    fn parse([cloud, subscription, group]: [Option<&str>; 3], own: &Value) -> Result<Self> {
        let or_own = |given: Option<&str>, field| {
            let value = given.map_or_else(|| required(own, field).context("this machine's metadata"), Ok);
            value.map(|value| value.trim().to_owned())
        };
        let subscription = or_own(subscription, "subscriptionId")?;
        let is_id =
            subscription.len() == 36 && subscription.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
        ensure!(is_id, "--azure-subscription takes the subscription's id, a GUID, not {subscription:?}");
        Ok(Self {
            cloud: or_own(cloud, "azEnvironment")?.parse().context("--azure-cloud")?,
            subscription: subscription.parse()?,
            group: or_own(group, "resourceGroupName")?.parse().context("--azure-resource-group")?,
        })
    }

    /// The id that the node claims, in our own spelling of the subscription and the group.
    fn confine(&self, attested: &Attested, claimed: &str) -> Result<ResourceId, Refusal> {
        let check = |what: &str, ours: &Name, theirs: &str| {
            let foreign = || Reason::ForeignMachine.because(format!("the machine's {what} is {theirs}, not {ours}"));
            ours.is(theirs).then_some(()).ok_or_else(foreign)
        };
        check("subscription", &self.subscription, attested.subscription.as_deref().unwrap_or("not attested"))?;
        let mut id: ResourceId = claimed.parse().map_err(|error| Reason::BadProof.because(error))?;
        if !id.is_vm() {
            return Err(Reason::BadProof.because(format!("{id} is not a virtual machine")));
        }
        check("subscription", &self.subscription, id.subscription.as_str())?;
        check("resource group", &self.group, id.group.as_str())?;
        (id.subscription, id.group) = (self.subscription.clone(), self.group.clone());
        Ok(id)
    }
}

/// Azure ignores the case of a tag's name and allows no slash in it, for which kOps writes `_`.
fn tag_name(name: &str) -> String {
    name.to_lowercase().replace('/', "_")
}
