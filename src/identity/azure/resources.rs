//! The fields that the server reads of Resource Manager's replies. Azure leaves a field out, or sets it to null,
//! while it has no value for it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Deserialize;

use super::field::optional;

#[derive(Deserialize)]
pub struct VirtualMachine {
    name: Option<String>,
    tags: Option<BTreeMap<String, String>>,
    #[serde(default)]
    properties: VmProperties,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct VmProperties {
    vm_id: Option<String>,
    os_profile: Option<OsProfile>,
    instance_view: Option<InstanceView>,
    network_profile: Option<NetworkProfile>,
    /// Only a member of a flexible scale set has this.
    virtual_machine_scale_set: Option<Reference>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OsProfile {
    pub computer_name: Option<String>,
}

#[derive(Deserialize)]
struct InstanceView {
    statuses: Option<Vec<Status>>,
}

#[derive(Deserialize)]
struct Status {
    code: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NetworkProfile {
    network_interfaces: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
pub struct Reference {
    pub id: String,
}

/// A network interface, one of its IP configurations, or a public address. Each has its own few of the properties.
#[derive(Deserialize)]
pub struct NetworkResource {
    #[serde(default)]
    properties: NetworkProperties,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NetworkProperties {
    ip_configurations: Option<Vec<NetworkResource>>,
    #[serde(rename = "privateIPAddress")]
    private_address: Option<String>,
    #[serde(rename = "publicIPAddress")]
    public_address: Option<Reference>,
    ip_address: Option<String>,
}

impl VirtualMachine {
    pub fn vm_id(&self) -> Option<&str> {
        optional(&self.properties.vm_id)
    }

    pub fn vm_name(&self) -> Option<&str> {
        optional(&self.name)
    }

    /// The instance view has a computer name too, but the guest reports that one, so it proves nothing.
    pub fn computer_name(&self) -> Option<&str> {
        optional(&self.properties.os_profile.as_ref()?.computer_name)
    }

    pub fn is_in_flexible_set(&self) -> bool {
        self.properties.virtual_machine_scale_set.is_some()
    }

    pub fn power_state(&self) -> Option<&str> {
        let statuses = self.properties.instance_view.as_ref()?.statuses.as_ref()?;
        statuses.iter().find_map(|status| status.code.as_ref()?.strip_prefix("PowerState/"))
    }

    /// The names come in lower case, because Azure ignores their case.
    pub fn tags(&self) -> Vec<(String, String)> {
        self.tags.iter().flatten().map(|(name, value)| (name.to_lowercase(), value.clone())).collect()
    }

    pub fn interfaces(&self) -> &[Reference] {
        self.properties.network_profile.as_ref().and_then(|it| it.network_interfaces.as_deref()).unwrap_or_default()
    }
}

impl NetworkResource {
    /// An interface's private addresses.
    pub fn private_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.configurations().filter_map(|it| it.private_address.as_ref()?.parse().ok())
    }

    /// Where an interface's public addresses can be read.
    pub fn public_addresses(&self) -> impl Iterator<Item = &Reference> {
        self.configurations().filter_map(|it| it.public_address.as_ref())
    }

    /// The value of a public address.
    pub fn into_address(self) -> Option<String> {
        self.properties.ip_address
    }

    fn configurations(&self) -> impl Iterator<Item = &NetworkProperties> {
        self.properties.ip_configurations.iter().flatten().map(|configuration| &configuration.properties)
    }
}
