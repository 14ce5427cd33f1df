//! Noticing a disk that has been copied together with its identity. Nothing here does I/O.
//!
//! With most sources a copy has another identity, and `verdict` sees that. But the `key` source keeps its key on the
//! disk, and cloned VMs often share one virtual TPM. There, only the hardware's numbers tell the copy from the original.

use crate::identity::WhenCopied;
use crate::identity::hardware::{Hardware, HardwareRecord};
use crate::protocol::Identity;

#[derive(Debug, PartialEq)]
pub enum HardwareVerdict {
    /// Nothing shows a copy. The record should be this.
    Same(HardwareRecord),
    /// This is another machine. It can join as itself once the original's files are gone and the record is this.
    Copy { why: String, record: HardwareRecord },
    /// This is another machine, and it would prove that it is the original. So it must not ask for a token.
    SharesIdentity { why: String },
    /// This is another machine, and its TPM has not yet said whether it has an identity of its own.
    MayShareIdentity { why: String },
}

impl HardwareVerdict {
    pub fn evidence_of_a_copy(&self) -> Option<&str> {
        match self {
            Self::Same(_) => None,
            Self::Copy { why, .. } | Self::SharesIdentity { why } | Self::MayShareIdentity { why } => Some(why),
        }
    }
}

/// `identity` is what the source says now, if it has answered.
pub fn judge(
    when_copied: WhenCopied,
    record: Option<&HardwareRecord>,
    hardware: &Hardware,
    identity: Option<&Identity>,
) -> HardwareVerdict {
    let fresh = HardwareRecord { hardware: hardware.clone(), identity: identity.cloned() };
    let Some(record) = record else { return HardwareVerdict::Same(fresh) };
    let Some(difference) = record.hardware.difference_from(hardware) else {
        let hardware = fresh.hardware.completed_from(&record.hardware);
        return HardwareVerdict::Same(HardwareRecord {
            hardware,
            identity: fresh.identity.or(record.identity.clone()),
        });
    };
    let why = format!("this disk is a copy from other hardware ({difference})");
    if when_copied == WhenCopied::KeyOnDisk {
        return HardwareVerdict::Copy { why, record: HardwareRecord { identity: None, ..fresh } };
    }
    match identity {
        None => HardwareVerdict::MayShareIdentity { why },
        Some(identity) if record.identity.as_ref() == Some(identity) => HardwareVerdict::SharesIdentity {
            why: format!("{why}, and the virtual TPM was copied with it, so both machines are {identity}"),
        },
        Some(_) => HardwareVerdict::Copy { why, record: fresh },
    }
}

#[cfg(test)]
mod tests {
    use super::WhenCopied::{KeyOnDisk, MayShareTpm};
    use super::*;

    fn record(serial: &str, identity: &str) -> HardwareRecord {
        HardwareRecord {
            hardware: Hardware::of([("product_serial", serial.to_owned())]),
            identity: identity.parse().ok(),
        }
    }

    #[test]
    fn each_change_of_hardware_and_identity_has_its_verdict() {
        // The disk has the record of the hardware `s1` with the identity `tpm:1`.
        for (when_copied, serial, identity, expected) in [
            (MayShareTpm, "s1", "tpm:1", "same s1 tpm:1"),
            (MayShareTpm, "", "", "same s1 tpm:1"),
            (MayShareTpm, "s1", "tpm:2", "same s1 tpm:2"),
            (MayShareTpm, "s2", "tpm:2", "copy s2 tpm:2"),
            (MayShareTpm, "s2", "tpm:1", "shares"),
            (MayShareTpm, "s2", "", "may share"),
            (KeyOnDisk, "s2", "", "copy s2 "),
            (KeyOnDisk, "Default string", "tpm:1", "same s1 tpm:1"),
        ] {
            let now = record(serial, identity);
            let show = |it: HardwareRecord| {
                format!(
                    "{} {}",
                    it.hardware.serial().unwrap(),
                    it.identity.map(|it| it.to_string()).unwrap_or_default()
                )
            };
            let verdict = match judge(when_copied, Some(&record("s1", "tpm:1")), &now.hardware, now.identity.as_ref()) {
                HardwareVerdict::Same(record) => format!("same {}", show(record)),
                HardwareVerdict::Copy { record, .. } => format!("copy {}", show(record)),
                HardwareVerdict::SharesIdentity { .. } => "shares".to_owned(),
                HardwareVerdict::MayShareIdentity { .. } => "may share".to_owned(),
            };
            assert_eq!(verdict, expected, "{serial} {identity}");
        }
    }
}
