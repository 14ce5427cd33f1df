//! What Azure Resource Manager says of a virtual machine.

use std::net::IpAddr;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::login::Login;
use super::resource_id::ResourceId;
use super::{SOURCE, items, optional, required};
use crate::base::sync::lock;
use crate::base::time::Deadline;
use crate::identity::ProviderId;
use crate::identity::cloud::Instance;
use crate::net::{Http, Reply};
use crate::protocol::{Reason, Refusal};

const MAX_REPLY_BYTES: u64 = 256 << 10;
const MAX_THROTTLED: usize = 512;
const LONGEST_THROTTLE: Duration = Duration::from_secs(600);

pub struct ResourceManager {
    http: Http,
    login: Login,
    /// Requests whose `Retry-After` outlasted a join. Azure also throttles single VMs, so one does not stop the rest.
    throttled: Mutex<Vec<(String, Deadline)>>,
}

impl ResourceManager {
    pub fn new(http: Http, login: Login) -> Self {
        Self { http, login, throttled: Mutex::default() }
    }

    /// The machine at `id`, if it is the one with `vm_id`. Tag names come in lower case.
    pub fn instance(&self, id: &ResourceId, vm_id: &str, deadline: Deadline) -> Result<Instance, Refusal> {
        let vm = self.read(id, deadline)?;
        let properties = &vm["properties"];
        let Some(found) = optional(properties, "vmId")? else {
            return Err(Reason::NotInCluster.because(format!("Azure shows no vmId for {id} yet")));
        };
        if !found.eq_ignore_ascii_case(vm_id) {
            return Err(Reason::ForeignMachine.because(format!("{id} is not the machine in the attested document")));
        }
        let mut statuses = items(&properties["instanceView"]["statuses"]).iter();
        let state = statuses.find_map(|status| status["code"].as_str()?.strip_prefix("PowerState/"));
        let tags = vm["tags"].as_object().into_iter().flatten();
        Ok(Instance {
            identity: SOURCE.identity(vm_id),
            // The instance view has a name too, but the guest reports that one.
            name: optional(properties, "osProfile.computerName")?.unwrap_or_default().to_owned(),
            provider_id: ProviderId {
                text: format!("azure://{id}"),
                is_same: str::eq_ignore_ascii_case,
                is_needed_by_kubelet: false,
            },
            state: state.unwrap_or("unknown").to_owned(),
            addresses: self.addresses(properties, deadline)?,
            tags: tags.map(|(name, value)| (name.to_lowercase(), value.as_str().unwrap_or_default().into())).collect(),
        })
    }

    fn addresses(&self, vm_properties: &Value, deadline: Deadline) -> Result<Vec<IpAddr>, Refusal> {
        let mut addresses = Vec::new();
        for reference in items(&vm_properties["networkProfile"]["networkInterfaces"]) {
            let id = required(reference, "id").and_then(str::parse).context("the machine's network interface")?;
            let interface = self.read(&id, deadline)?;
            for configuration in items(&interface["properties"]["ipConfigurations"]) {
                let address = configuration["properties"]["privateIPAddress"].as_str();
                addresses.extend(address.and_then(|address| address.parse::<IpAddr>().ok()));
            }
        }
        Ok(addresses)
    }

    fn read(&self, id: &ResourceId, deadline: Deadline) -> Result<Value, Refusal> {
        let failed = || format!("cannot read {id} from Azure");
        let reply = self.get(&id.request(), deadline).with_context(failed)?;
        if reply.status == 404 {
            return Err(Reason::NotInCluster.because(format!("Azure does not show {id}: {}", reply.complaint())));
        }
        Ok(reply.success().and_then(|reply| reply.json()).with_context(failed)?)
    }

    fn get(&self, request: &str, deadline: Deadline) -> Result<Reply> {
        self.check_not_throttled(request)?;
        let bearer = self.login.token(deadline)?.bearer();
        let call = self.http.call("GET", request).header("Authorization", bearer.expose()).limit(MAX_REPLY_BYTES);
        let reply = call.send(deadline)?;
        if reply.status == 401 {
            self.login.doubt_token();
        }
        if reply.is_transient() && !reply.retry_after().is_zero() {
            let mut throttled = lock(&self.throttled);
            if throttled.len() < MAX_THROTTLED {
                throttled.push((request.to_owned(), Deadline::after(reply.retry_after().min(LONGEST_THROTTLE))));
            }
        }
        Ok(reply)
    }

    fn check_not_throttled(&self, request: &str) -> Result<()> {
        let mut throttled = lock(&self.throttled);
        throttled.retain(|(_, until)| !until.passed());
        if let Some((_, until)) = throttled.iter().find(|(held, _)| held.eq_ignore_ascii_case(request)) {
            bail!("it asked us to wait, and {}s of that are left", until.left().as_secs() + 1);
        }
        Ok(())
    }
}
