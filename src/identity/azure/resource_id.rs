//! Resource Manager's ids, taken apart so that no foreign text is pasted into a URL.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};

use crate::base::text::excerpt;
use crate::net::encode;

/// One part of a path: never empty, never `..`, and with nothing that means something in a URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(String);

#[derive(Clone, Debug)]
pub struct ResourceId {
    pub subscription: Name,
    pub group: Name,
    resource: Resource,
}

#[derive(Clone, Debug)]
enum Resource {
    /// Standalone, or in a flexible scale set.
    Vm(Name),
    UniformVm {
        set: Name,
        index: Name,
    },
    Interface(Name),
    UniformInterface {
        set: Name,
        index: Name,
        name: Name,
    },
}

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Azure's services disagree about the case of names.
    pub fn is(&self, other: &str) -> bool {
        self.0.to_lowercase() == other.to_lowercase()
    }
}

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_plain = text.chars().all(|character| character.is_alphanumeric() || "-_.()".contains(character));
        let is_name = is_plain && (1..=400).contains(&text.len()) && !text.ends_with('.');
        ensure!(is_name, "{:?} is not a valid name in Azure", excerpt(text));
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl ResourceId {
    pub fn is_vm(&self) -> bool {
        matches!(self.resource, Resource::Vm(_) | Resource::UniformVm { .. })
    }

    /// The path and query that read this resource.
    pub fn request(&self) -> String {
        let query = match self.resource {
            Resource::Vm(_) | Resource::UniformVm { .. } => "api-version=2024-03-01&%24expand=instanceView",
            Resource::Interface(_) => "api-version=2022-01-01",
            Resource::UniformInterface { .. } => "api-version=2018-10-01",
        };
        let parts: Vec<_> = self.to_string().split('/').map(|part| encode(part).to_string()).collect();
        format!("{}?{query}", parts.join("/"))
    }
}

impl FromStr for ResourceId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        // An id alternates between fixed words, in any case, and names.
        let parts: Vec<_> = text.split('/').collect();
        let words = parts.iter().skip(1).step_by(2).map(|word| word.to_ascii_lowercase()).collect::<Vec<_>>().join(" ");
        let names = parts.iter().skip(2).step_by(2).map(|name| name.parse()).collect::<Result<Vec<Name>>>()?;
        let unknown = || format!("{:?} is not the id of a virtual machine or a network interface", excerpt(text));
        let (Some(&""), Some(kind), [subscription, group, provider, names @ ..]) =
            (parts.first(), words.strip_prefix("subscriptions resourcegroups providers "), &names[..])
        else {
            bail!(unknown());
        };
        let is_number = |name: &Name| name.0.bytes().all(|byte| byte.is_ascii_digit());
        let resource = match (provider.0.to_ascii_lowercase().as_str(), kind, names) {
            ("microsoft.compute", "virtualmachines", [name]) => Resource::Vm(name.clone()),
            ("microsoft.compute", "virtualmachinescalesets virtualmachines", [set, index]) if is_number(index) => {
                Resource::UniformVm { set: set.clone(), index: index.clone() }
            }
            // A flexible set's member has a name for an index, and can be read only as an ordinary VM.
            ("microsoft.compute", "virtualmachinescalesets virtualmachines", [_, name]) => Resource::Vm(name.clone()),
            ("microsoft.compute", "virtualmachinescalesets virtualmachines networkinterfaces", [set, index, name]) => {
                Resource::UniformInterface { set: set.clone(), index: index.clone(), name: name.clone() }
            }
            ("microsoft.network", "networkinterfaces", [name]) => Resource::Interface(name.clone()),
            _ => bail!(unknown()),
        };
        Ok(Self { subscription: subscription.clone(), group: group.clone(), resource })
    }
}

impl fmt::Display for ResourceId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        const SETS: &str = "Microsoft.Compute/virtualMachineScaleSets";
        write!(formatter, "/subscriptions/{}/resourceGroups/{}/providers/", self.subscription, self.group)?;
        match &self.resource {
            Resource::Vm(name) => write!(formatter, "Microsoft.Compute/virtualMachines/{name}"),
            Resource::UniformVm { set, index } => write!(formatter, "{SETS}/{set}/virtualMachines/{index}"),
            Resource::Interface(name) => write!(formatter, "Microsoft.Network/networkInterfaces/{name}"),
            Resource::UniformInterface { set, index, name } => {
                write!(formatter, "{SETS}/{set}/virtualMachines/{index}/networkInterfaces/{name}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GROUP: &str = "/subscriptions/s/resourceGroups/g/providers";

    #[test]
    fn an_id_is_rebuilt_from_its_names_and_encoded() {
        let id = "/SUBSCRIPTIONS/s/resourcegroups/Grün(1)/providers/microsoft.compute/virtualmachines/Vm_1";
        assert_eq!(
            id.parse::<ResourceId>().unwrap().request(),
            "/subscriptions/s/resourceGroups/Gr%C3%BCn%281%29/providers/Microsoft.Compute/virtualMachines/Vm_1\
             ?api-version=2024-03-01&%24expand=instanceView"
        );
    }

    #[test]
    fn nothing_else_is_an_id() {
        for name in ["", "..", "a/", "a/runCommand", "a/extensions/b", "a?b=c", "a#", "a%2fb", "a\\b", "a b", "a\r\nb"]
        {
            let id = format!("{GROUP}/Microsoft.Compute/virtualMachines/{name}");
            assert!(id.parse::<ResourceId>().is_err(), "{id}");
        }
        let relative = format!("host{GROUP}/Microsoft.Compute/virtualMachines/a");
        for id in ["", "/", GROUP, &relative, &format!("{GROUP}/Microsoft.KeyVault/virtualMachines/a")] {
            assert!(id.parse::<ResourceId>().is_err(), "{id}");
        }
    }
}
