//! Whether a proven machine may have its name now. Nothing here does I/O.

use std::net::IpAddr;

use super::Features;
use crate::identity::{Machine, Ownership, Role};
use crate::inventory::Machines;
use crate::kube::objects::Node;
use crate::protocol::{NodeName, Reason, Refusal};

/// The checks that need no Node, so that they cost no API call.
pub fn check_machine(machine: &Machine, peer: IpAddr, machines: &Machines, features: Features) -> Result<(), Refusal> {
    let (identity, name) = (machine.identity(), machine.name());
    if machines.bans_identity(identity) {
        return Err(Reason::Banned.because(format!("the machine {identity} is banned")));
    }
    check_not_banned(name, machines)?;

    let enrolled = machines.enrolled(identity);
    match &enrolled {
        Some(enrolled) if enrolled.name != *name => {
            return Err(
                Reason::NotEnrolled.because(format!("{identity} is enrolled as {}, not as {name}", enrolled.name))
            );
        }
        None if machines.has_name(name) => {
            return Err(Reason::NotEnrolled.because(format!("{name} is enrolled to another machine than {identity}")));
        }
        _ => {}
    }

    let listed = enrolled.map(|enrolled| enrolled.addresses).filter(|addresses| !addresses.is_empty());
    let excludes_peer = |addresses: &[IpAddr]| !addresses.contains(&peer);
    if features.verify_ip && [machine.addresses(), listed].into_iter().flatten().any(excludes_peer) {
        return Err(
            Reason::AddressMismatch.because(format!("the request came from {peer}, which is not an address of {name}"))
        );
    }
    if machine.role() == Role::ControlPlane {
        return Err(Reason::ControlPlaneName.because(format!("{name} is a master by its cloud role tag")));
    }
    Ok(())
}

/// The checks against the Node that already has the machine's name.
pub fn check_node(machine: &Machine, node: &Node, features: Features) -> Result<(), Refusal> {
    let name = machine.name();
    if features.verify_registration && !node.is_control_plane() && !is_same_machine(machine, node) {
        return Err(Reason::NameInUse.because(format!("the Node {name} exists and is not shown to be this machine")));
    }
    check_name_is_free(name, node, features)
}

pub fn check_not_banned(name: &NodeName, machines: &Machines) -> Result<(), Refusal> {
    if machines.bans_name(name) { Err(Reason::Banned.because(format!("the name {name} is banned"))) } else { Ok(()) }
}

/// Asked once for the token, and again for the certificate. No feature frees a master's name.
pub fn check_name_is_free(name: &NodeName, node: &Node, features: Features) -> Result<(), Refusal> {
    if node.is_control_plane() {
        return Err(Reason::ControlPlaneName.because(format!("the Node {name} has a control-plane role")));
    }
    if features.verify_registration && !node.kubelet_is_gone() {
        return Err(Reason::NameInUse.because(format!("the Node {name} has a live kubelet")));
    }
    Ok(())
}

fn is_same_machine(machine: &Machine, node: &Node) -> bool {
    let registered = &node.spec.provider_id;
    match machine.ownership() {
        Ownership::Name => true,
        Ownership::Nothing => false,
        Ownership::ProviderId(_) if registered.is_empty() => {
            let internal = node.status.addresses.iter().filter(|address| address.kind == "InternalIP");
            let mut internal = internal.filter_map(|address| address.address.parse::<IpAddr>().ok());
            internal.any(|address| machine.addresses().unwrap_or_default().contains(&address))
        }
        Ownership::ProviderId(id) if id.starts_with("azure:") => id.eq_ignore_ascii_case(registered),
        // AWS accepts an id with or without the zone; the instance id alone is unique.
        Ownership::ProviderId(id) if id.starts_with("aws:") => {
            registered.starts_with("aws:") && id.rsplit('/').next() == registered.rsplit('/').next()
        }
        Ownership::ProviderId(id) => id == registered,
    }
}
