//! The server's half: the signature, then freshness, then the look-up.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::compute::{Compute, Resource};
use super::keys::GoogleKeys;
use super::membership::Membership;
use super::metadata::Metadata;
use super::token::{Claims, IdentityToken, NamedInstance, audience};
use crate::base::retry::{AttemptError, OrRetry};
use crate::base::text::excerpt;
use crate::base::time::Deadline;
use crate::identity::cloud::{Instance, Nonce};
use crate::identity::{Authorizer, Challenge, Machine, ProofKind, ProviderId, Registration, ServerSettings};
use crate::inventory::Machines;
use crate::protocol::{Reason, Refusal};

const START_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Project {
    id: String,
    cluster: String,
    /// Empty allows any.
    service_accounts: Vec<String>,
    name_by_hostname: bool,
    membership: Membership,
    keys: GoogleKeys,
    compute: Compute,
}

impl Project {
    pub fn new(settings: &ServerSettings) -> Result<Self, AttemptError> {
        let metadata = Metadata::new(settings.metadata_url.as_ref()).or_stop()?;
        let id = match &settings.gcp.project {
            Some(id) => id.trim().to_owned(),
            None => {
                let own = metadata.project(Deadline::after(START_TIMEOUT));
                own.context("cannot learn this machine's project; give --gcp-project").or_try_again()?
            }
        };
        Self::with_id(id, metadata, settings).or_stop()
    }

    fn with_id(id: String, metadata: Metadata, settings: &ServerSettings) -> Result<Self> {
        let is_id = id.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.' | b':'))
            && id.contains(|character: char| character.is_ascii_lowercase());
        ensure!(is_id, "--gcp-project takes a project's id, not its name or number: {:?}", excerpt(&id));
        for account in &settings.gcp.service_accounts {
            ensure!(account.contains('@'), "--gcp-service-account takes an email address, not {account:?}");
        }
        Ok(Self {
            cluster: settings.cluster_name.clone(),
            service_accounts: settings.gcp.service_accounts.clone(),
            name_by_hostname: settings.gcp.name_by_hostname,
            membership: Membership::new(settings),
            keys: GoogleKeys::new()?,
            compute: Compute::new(id.clone(), metadata)?,
            id,
        })
    }

    fn judge(&self, claims: &Claims, registration: &Registration) -> Result<Machine, Refusal> {
        claims.check_fresh(&audience(&self.cluster, Nonce::issued_for(registration)?), registration.now)?;
        self.check_is_ours(claims)?;
        self.look_up(&claims.instance, registration.deadline)
    }

    /// The same keys sign the tokens of all of Google's customers.
    fn check_is_ours(&self, claims: &Claims) -> Result<(), Refusal> {
        let (project, account) = (&claims.instance.project, claims.service_account.as_deref().unwrap_or_default());
        if *project != self.id {
            return Err(Reason::ForeignMachine.because(format!("the project {project:?} is not the cluster's")));
        }
        let allowed = &self.service_accounts;
        if !allowed.is_empty() && !allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(account)) {
            let detail = format!("the service account {account:?} is not one of --gcp-service-account");
            return Err(Reason::ForeignMachine.because(detail));
        }
        Ok(())
    }

    fn look_up(&self, named: &NamedInstance, deadline: Deadline) -> Result<Machine, Refusal> {
        let summary = self.compute.summary(named, deadline)?;
        let mut instance = Instance {
            identity: named.identity(),
            name: if self.name_by_hostname { hostname(named, &summary) } else { named.name.clone() },
            provider_id: ProviderId {
                text: format!("gce://{}/{}/{}", named.project, named.zone, named.name),
                is_same: str::eq,
                is_needed_by_kubelet: self.name_by_hostname,
            },
            state: summary.status().to_owned(),
            addresses: summary.addresses(),
            tags: summary.labels(),
        };
        let keys = &self.membership.metadata_keys;
        match instance.clone().into_machine(&self.membership.marks) {
            Err(refusal) if refusal.reason == Reason::NotInCluster && !summary.metadata(keys).is_empty() => {
                instance.tags.extend(self.compute.metadata_values(named, deadline)?.metadata(keys));
                instance.into_machine(&self.membership.marks)
            }
            by_labels => by_labels,
        }
    }
}

impl Authorizer for Project {
    fn proof_kind(&self) -> ProofKind {
        ProofKind::Fresh
    }

    fn challenge(&self, _: &[u8], _: &Machines) -> Result<Challenge, Refusal> {
        Nonce::issue(&self.cluster)
    }

    fn authorize(&self, registration: &Registration) -> Result<Machine, Refusal> {
        let token = IdentityToken::parse(registration.document)
            .context("the server's --authorizer is gcp, and this is no identity token")
            .map_err(|error| Reason::BadProof.because(error))?;
        let claims = self.keys.verify(&token, registration.deadline)?;
        self.judge(&claims, registration).map_err(|refusal| refusal.of(&claims.instance.identity()))
    }
}

/// The API shows only a custom host name. The default is that of zonal DNS, in which a
/// domain-scoped project's domain comes after its name.
fn hostname(named: &NamedInstance, summary: &Resource) -> String {
    let project = named.project.rsplit(':').collect::<Vec<_>>().join(".");
    summary.hostname().map_or_else(|| format!("{}.{}.c.{project}.internal", named.name, named.zone), str::to_owned)
}
