//! The `--machines` file: who is enrolled under which name, and who is banned.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};

use crate::base::files;
use crate::base::text::excerpt;
use crate::protocol::{Ban, Identity, IdentityKey, NodeName};

const MAX_FILE_BYTES: u64 = 64 << 20;

/// Whether a source could give a machine this identity. The sources use this module, so they pass it in.
pub type IdentityCheck = fn(&Identity) -> Result<()>;

/// Sorted arrays over shared storage: a map of strings would take several times the memory.
#[derive(Default)]
pub struct Machines {
    by_identity: Vec<Entry>,
    /// Positions in `by_identity`.
    by_name: Vec<u32>,
    names: String,
    addresses: Vec<IpAddr>,
    banned_identities: BTreeMap<IdentityKey, Identity>,
    banned_names: BTreeSet<NodeName>,
}

struct Entry {
    key: IdentityKey,
    name: Range<u32>,
    addresses: Range<u32>,
    line: u32,
}

pub struct Enrolled<'a> {
    pub name: NodeName,
    /// Empty if the line gives none.
    pub addresses: &'a [IpAddr],
}

impl Machines {
    /// An empty file is an error, because a failed write looks the same and would lift every ban.
    pub fn read(path: &Path, check: IdentityCheck) -> Result<Self> {
        Self::parse(&files::read_text_at_most(path, MAX_FILE_BYTES)?, check).with_context(|| path.display().to_string())
    }

    pub fn parse(text: &str, check: IdentityCheck) -> Result<Self> {
        let mut machines = Self::default();
        for (line, number) in text.lines().zip(1..) {
            machines.add(line, number, check).with_context(|| format!("line {number}"))?;
        }
        machines.index()?;
        Ok(machines)
    }

    fn add(&mut self, line: &str, number: u32, check: IdentityCheck) -> Result<()> {
        // A lone CR would let a comment swallow the bans after it.
        if line.trim_end().contains('\r') {
            bail!("lines must end with LF or CRLF, not with CR alone");
        }
        let content = line.split('#').next().unwrap_or_default().trim_start_matches('\u{feff}');
        let mut words = content.split_whitespace();
        match (words.next(), words.next()) {
            (None, _) => {}
            (Some(_), None) => bail!("expected `IDENTITY NAME [ADDRESS...]`, `ban IDENTITY` or `ban NAME`"),
            (Some(first), Some(target)) if first.eq_ignore_ascii_case("ban") => {
                if words.next().is_some() {
                    bail!("a ban takes one identity or one name; start a remark with #");
                }
                self.ban(target, check)?;
            }
            (Some(identity), Some(name)) => {
                let key = checked_identity(identity, check)?.key();
                let (first_letter, first_address) = (self.names.len() as u32, self.addresses.len() as u32);
                if name.parse::<IpAddr>().is_ok() {
                    bail!("the node name must come before the address {name}");
                }
                self.names.push_str(name.parse::<NodeName>()?.as_str());
                for word in words.flat_map(|word| word.split(',')).filter(|word| !word.is_empty()) {
                    let address: IpAddr =
                        word.parse().map_err(|_| anyhow!("{:?} is not an IP address", excerpt(word)))?;
                    self.addresses.push(address.to_canonical());
                }
                let (name, addresses) =
                    (first_letter..self.names.len() as u32, first_address..self.addresses.len() as u32);
                self.by_identity.push(Entry { key, name, addresses, line: number });
            }
        }
        Ok(())
    }

    fn ban(&mut self, target: &str, check: IdentityCheck) -> Result<()> {
        if target.parse::<IpAddr>().is_ok() {
            bail!("a ban takes an identity or a name, not the address {target}");
        } else if target.contains(':') {
            let identity = checked_identity(target, check)?;
            self.banned_identities.insert(identity.key(), identity);
        } else if target.len() == 64 && target.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            bail!("a key hash needs its source in front, as in tpm:{target}");
        } else {
            self.banned_names.insert(target.parse()?);
        }
        Ok(())
    }

    fn index(&mut self) -> Result<()> {
        let twice = |what, one: &Entry, other: &Entry| {
            anyhow!("line {}: duplicate {what}, already on line {}", one.line.max(other.line), one.line.min(other.line))
        };
        self.by_identity.sort_unstable_by_key(|entry| entry.key);
        if let Some(pair) = self.by_identity.windows(2).find(|pair| pair[0].key == pair[1].key) {
            return Err(twice("identity", &pair[0], &pair[1]));
        }
        let mut by_name: Vec<u32> = (0..self.by_identity.len() as u32).collect();
        by_name.sort_unstable_by_key(|position| self.name_at(*position));
        if let Some(pair) = by_name.windows(2).find(|pair| self.name_at(pair[0]) == self.name_at(pair[1])) {
            return Err(twice("name", &self.by_identity[pair[0] as usize], &self.by_identity[pair[1] as usize]));
        }
        self.by_name = by_name;
        self.by_identity.shrink_to_fit();
        self.names.shrink_to_fit();
        self.addresses.shrink_to_fit();
        Ok(())
    }

    fn name_at(&self, position: u32) -> &str {
        &self.names[widen(&self.by_identity[position as usize].name)]
    }

    fn entry_named(&self, name: &NodeName) -> Option<&Entry> {
        let found = self.by_name.binary_search_by_key(&name.as_str(), |position| self.name_at(*position)).ok()?;
        Some(&self.by_identity[self.by_name[found] as usize])
    }

    pub fn enrolled(&self, identity: &Identity) -> Option<Enrolled<'_>> {
        let position = self.by_identity.binary_search_by_key(&identity.key(), |entry| entry.key).ok()?;
        let addresses = &self.addresses[widen(&self.by_identity[position].addresses)];
        Some(Enrolled { name: self.name_at(position as u32).parse().ok()?, addresses })
    }

    pub fn has_name(&self, name: &NodeName) -> bool {
        self.entry_named(name).is_some()
    }

    pub fn bans_identity(&self, identity: &Identity) -> bool {
        self.bans_key(identity.key())
    }

    pub fn bans_key(&self, key: IdentityKey) -> bool {
        self.banned_identities.contains_key(&key)
    }

    /// Whether the name is banned, or is enrolled to a machine that is.
    pub fn bans_name(&self, name: &NodeName) -> bool {
        self.banned_names.contains(name) || self.entry_named(name).is_some_and(|entry| self.bans_key(entry.key))
    }

    pub fn bans(&self) -> impl Iterator<Item = Ban> {
        let machines = self.banned_identities.values().cloned().map(Ban::Machine);
        machines.chain(self.banned_names.iter().cloned().map(Ban::Name))
    }

    pub fn summary(&self) -> String {
        let bans = self.banned_identities.len() + self.banned_names.len();
        format!("{} enrolled, {bans} banned", self.by_identity.len())
    }
}

fn checked_identity(text: &str, check: IdentityCheck) -> Result<Identity> {
    let identity = text.parse()?;
    check(&identity).map(|()| identity)
}

fn widen(range: &Range<u32>) -> Range<usize> {
    range.start as usize..range.end as usize
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::check_identity;

    #[test]
    fn a_file_as_people_type_it() {
        let hash = "aB".repeat(32);
        let text = format!(
            "# rack 1\r\n\r\n TPM:{hash}\tEdge-1  192.0.2.1, ::ffff:192.0.2.2 # top\r\nban old\r\naws:i-1 b\nBAN aws:I-1"
        );
        let machines = Machines::parse(&text, check_identity).unwrap();
        let enrolled = machines.enrolled(&format!("tpm:{}", "ab".repeat(32)).parse().unwrap()).unwrap();
        assert_eq!(enrolled.name.as_str(), "edge-1");
        assert_eq!(enrolled.addresses, [IpAddr::from([192, 0, 2, 1]), IpAddr::from([192, 0, 2, 2])]);
        let banned = ["old", "b", "edge-1"].map(|name| machines.bans_name(&name.parse().unwrap()));
        assert_eq!(banned, [true, true, false]);
    }

    #[test]
    fn a_bad_line_is_named() {
        for (text, message) in [
            ("aws:i-1 a\n\naws:I-1 b", "line 3: duplicate identity, already on line 1"),
            ("aws:i-1 a\naws:i-2 A", "line 2: duplicate name, already on line 1"),
            ("#\naws:i-1", "line 2: expected"),
            ("tpm:abc a", "64 hex digits"),
            ("a aws:i-1", "not an identity"),
            ("aws:i-1 192.0.2.1", "name must come before"),
            ("aws:i-1 a 192.0.2.0/24", "not an IP address"),
            ("ban 192.0.2.7", "not the address"),
            ("ban a b", "one identity or one name"),
            (&format!("ban {}", "a".repeat(64)), "needs its source"),
            ("# bans\rban a\r", "CR alone"),
        ] {
            let error = format!("{:#}", Machines::parse(text, check_identity).err().unwrap());
            assert!(error.contains(message), "{text:?}: {error}");
        }
    }

    #[test]
    fn every_one_of_100_000_entries_is_found() {
        let text: String = (0..100_000).map(|n| format!("tpm:{n:064x} node-{n}\n")).collect();
        let machines = Machines::parse(&text, check_identity).unwrap();
        for n in 0..100_000 {
            let enrolled = machines.enrolled(&format!("tpm:{n:064x}").parse().unwrap()).unwrap();
            assert_eq!(enrolled.name.as_str(), format!("node-{n}"));
        }
    }
}
