//! The fields that the server reads of Resource Manager's replies. Azure leaves a field out, or sets it to null,
//! while it has no value for it.

use std::net::IpAddr;

use serde_json::Value;

use crate::base::json::Fields;

pub struct VirtualMachine(pub Value);

pub struct Interface(pub Value);

impl VirtualMachine {
    pub fn vm_id(&self) -> Option<&str> {
        self.0.required("properties.vmId").ok()
    }

    pub fn vm_name(&self) -> Option<&str> {
        self.0.required("name").ok()
    }

    /// The instance view has a computer name too, but the guest reports that one, so it proves nothing.
    pub fn computer_name(&self) -> Option<&str> {
        self.0.required("properties.osProfile.computerName").ok()
    }

    pub fn is_in_flexible_set(&self) -> bool {
        !self.0.at("properties.virtualMachineScaleSet").is_null()
    }

    pub fn power_state(&self) -> Option<&str> {
        let statuses = self.0.items("properties.instanceView.statuses");
        statuses.iter().find_map(|status| status["code"].as_str()?.strip_prefix("PowerState/"))
    }

    /// The names come in lower case, because Azure ignores their case.
    pub fn tags(&self) -> Vec<(String, String)> {
        self.0.entries("tags").into_iter().map(|(name, value)| (name.to_lowercase(), value)).collect()
    }

    /// The ids of its network interfaces.
    pub fn interfaces(&self) -> impl Iterator<Item = &str> {
        self.0.items("properties.networkProfile.networkInterfaces").iter().filter_map(|it| it["id"].as_str())
    }
}

impl Interface {
    pub fn private_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.of_each_configuration("properties.privateIPAddress").filter_map(|address| address.parse().ok())
    }

    /// The ids under which its public addresses can be read.
    pub fn public_addresses(&self) -> impl Iterator<Item = &str> {
        self.of_each_configuration("properties.publicIPAddress.id")
    }

    fn of_each_configuration(&self, path: &str) -> impl Iterator<Item = &str> {
        self.0.items("properties.ipConfigurations").iter().filter_map(move |it| it.required(path).ok())
    }
}

pub fn public_address(resource: &Value) -> Option<String> {
    resource.required("properties.ipAddress").ok().map(str::to_owned)
}
