//! What a token says about its machine. It travels in the token's groups, which the API server copies into
//! each CSR. So every replica can read it, and nobody can forge it.

use anyhow::{Context, Result, bail, ensure};

use super::{Identity, IdentityKey, NodeName};

/// Every token of ours is in this group.
pub const GROUP: &str = "system:bootstrappers:node-authorizer";

/// Kubernetes allows a group 256 characters after `system:bootstrappers:`, all from `[a-z0-9:-]`.
const MAX_GROUP_LENGTH: usize = "system:bootstrappers:".len() + 256;
const MAX_NAME_LENGTH: usize = MAX_GROUP_LENGTH - GROUP.len() - ":node:".len();

#[derive(Clone, Debug, PartialEq)]
pub struct Binding {
    /// The one name that the token can get a certificate for.
    pub name: NodeName,
    pub holder: Holder,
    /// The container runtime's socket, if the node runs with `--kubeadm`.
    pub cri_socket: Option<String>,
}

/// The machine that a token was issued to.
#[derive(Clone, Debug, PartialEq)]
pub struct Holder {
    pub key: IdentityKey,
    /// Only for people to read. `None` if it is too long for a group.
    pub identity: Option<Identity>,
}

impl Holder {
    pub fn of(identity: &Identity) -> Self {
        Self { key: identity.key(), identity: Some(identity.clone()) }
    }

    /// Leaves out an identity that does not have this key.
    pub fn new(key: IdentityKey, identity: Option<Identity>) -> Self {
        Self { key, identity: identity.filter(|identity| identity.key() == key) }
    }
}

impl Binding {
    /// The value of `auth-extra-groups`. A group cannot hold a dot, so dots become colons.
    pub fn to_groups(&self) -> Result<String> {
        check_can_bind(&self.name)?;
        let fields = [
            ("node", Some(self.name.to_string())),
            ("machine", Some(self.holder.key.to_string())),
            ("identity", self.holder.identity.as_ref().map(Identity::to_string)),
            ("cri", self.cri_socket.as_ref().map(hex::encode)),
        ];
        let mut groups = GROUP.to_owned();
        for (field, value) in fields {
            let group = format!("{GROUP}:{field}:{}", value.unwrap_or_default().replace('.', ":"));
            // One invalid group would make the whole token useless, so it is left out. An absent field gives a
            // group that ends in a colon, and is left out in the same way.
            if group.len() <= MAX_GROUP_LENGTH && group.ends_with(|last: char| last.is_ascii_alphanumeric()) {
                groups.extend([",", &group]);
            }
        }
        Ok(groups)
    }

    pub fn from_groups(groups: &[String]) -> Result<Self> {
        let field = |field: &str| {
            let prefix = format!("{GROUP}:{field}:");
            let mut values = groups.iter().filter_map(|group| group.strip_prefix(&prefix));
            let first = values.next();
            let is_the_only_one = values.next().is_none();
            first.filter(|_| is_the_only_one)
        };
        let Some(name) = field("node") else { bail!("its token is not bound to exactly one node name") };
        let identity = field("identity").and_then(|text| text.split_once(':'));
        let identity = identity.map(|(source, id)| Identity::new(source, &id.replace(':', ".")));
        let key = field("machine").and_then(IdentityKey::from_hex).context("its token names no machine")?;
        Ok(Self {
            name: name.replace(':', ".").parse()?,
            holder: Holder::new(key, identity),
            cri_socket: field("cri").and_then(|text| String::from_utf8(hex::decode(text).ok()?).ok()),
        })
    }
}

pub fn check_can_bind(name: &NodeName) -> Result<()> {
    let fits = name.as_str().len() <= MAX_NAME_LENGTH;
    ensure!(fits, "a token cannot be bound to a name of over {MAX_NAME_LENGTH} characters");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::MAX_CRI_SOCKET_BYTES;

    fn binding(name: &str, identity: &str, cri_socket: Option<&str>) -> Binding {
        let holder = Holder::of(&identity.parse().unwrap());
        Binding { name: name.parse().unwrap(), holder, cri_socket: cri_socket.map(str::to_owned) }
    }

    fn through_kubernetes(binding: &Binding) -> Binding {
        let groups: Vec<_> = binding.to_groups().unwrap().split(',').map(str::to_owned).collect();
        for group in &groups {
            let rest = group.strip_prefix("system:bootstrappers:").unwrap();
            let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b":-".contains(&byte);
            assert!(rest.len() <= 256 && rest.bytes().all(is_allowed) && !rest.ends_with([':', '-']), "{group}");
        }
        Binding::from_groups(&groups).unwrap()
    }

    #[test]
    fn a_binding_survives_its_groups() {
        for binding in [
            binding("a", "aws:i-1", None),
            binding("a.b-c.example", "alwaysallow:a.b-c.example", Some("unix:///run/CRI.sock")),
            binding(&"n".repeat(235), &format!("x509:{:064}", 1), Some(&"s".repeat(MAX_CRI_SOCKET_BYTES))),
        ] {
            assert_eq!(through_kubernetes(&binding), binding);
        }
        assert!(binding(&"n".repeat(236), "aws:i-1", None).to_groups().is_err());
    }

    #[test]
    fn an_identity_that_no_group_can_hold_travels_as_its_key() {
        for identity in [format!("alwaysallow:{}", "n".repeat(235)), "aws:i-".to_owned()] {
            let holder = through_kubernetes(&binding("a", &identity, None)).holder;
            assert_eq!(holder, Holder { key: identity.parse::<Identity>().unwrap().key(), identity: None });
        }
    }

    #[test]
    fn a_token_needs_exactly_one_name() {
        for names in [&[][..], &["a", "b"], &["a_b"]] {
            let mut groups: Vec<_> = names.iter().map(|name| format!("{GROUP}:node:{name}")).collect();
            groups.push(format!("{GROUP}:machine:{:032}", 1));
            assert!(Binding::from_groups(&groups).is_err(), "{names:?}");
        }
    }
}
