//! A folder with a CA and the certificates that it has issued. What exists is kept, and no key is ever overwritten.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};

use super::Say;
use crate::base::files::{self, PRIVATE, PUBLIC};
use crate::base::random;
use crate::base::time::rfc3339;
use crate::pki::{Authority, Certificate, Credential, HostName, PrivateKey, Purpose, pem};
use crate::protocol::{DEFAULT_CLIENT_COMMON_NAME, NodeName, SERVER_COMMON_NAME, binding};

/// This long, because an image that was baked years ago must still join.
pub const CA_LIFETIME: Duration = Duration::from_secs(3650 * 24 * 3600);

/// The certificates that a folder must have, beside the CA's and the shared client's.
pub struct Wanted<'a> {
    /// With none, no server certificate is made.
    pub server_names: &'a [HostName],
    pub machines: &'a [NodeName],
    pub lifetime: Duration,
}

/// A node name for which `make_missing` can make a certificate that the server will accept.
pub fn machine_name(text: &str) -> Result<NodeName> {
    let name: NodeName = text.parse()?;
    ensure!(![DEFAULT_CLIENT_COMMON_NAME, SERVER_COMMON_NAME].contains(&name.as_str()), "the name {name} is reserved");
    ensure!(!name.as_str().ends_with("-key"), "a name cannot end in -key: {name}.pem is the file of another's key");
    binding::check_can_bind(&name)?;
    Ok(name)
}

/// The CA's key is read only to issue a certificate, so it can be kept elsewhere in between.
pub fn make_missing(folder: &Path, wanted: &Wanted, say: Say) -> Result<()> {
    let ca = Pair::at(folder, "ca");
    // The name is unique, so that two CAs can share a bundle while one replaces the other.
    let ca_name = format!("node-authorizer CA {:08x}", random::number() as u32);
    let verb = ca.make_if_missing(&|key| Authority::self_signed(&ca_name, key, CA_LIFETIME))?;
    let bundle = pem::read_certificates(&ca.certificate)?;
    if let Some(longest_lived) = bundle.iter().max_by_key(|certificate| certificate.not_after()) {
        say(&ca.describe(verb, longest_lived));
    }

    let issue = |stem: &str, common_name: &str, purpose: Purpose| {
        let pair = Pair::at(folder, stem);
        let verb = pair.make_if_missing(&|key| {
            let authority = Authority::new(ca.read()?).with_context(|| ca.certificate.display().to_string())?;
            authority.issue(common_name, key, &purpose, wanted.lifetime)
        })?;
        let leaf = pair.read()?.leaf;
        say(&pair.describe(verb, &leaf));
        check_fits(&leaf, &bundle, &purpose)
            .with_context(|| format!("delete {} to have it issued again", pair.certificate.display()))
    };
    issue("client", DEFAULT_CLIENT_COMMON_NAME, Purpose::Client)?;
    if !wanted.server_names.is_empty() {
        issue("server", SERVER_COMMON_NAME, Purpose::Server(wanted.server_names, &[]))?;
    }
    wanted.machines.iter().try_for_each(|name| issue(&format!("machines/{name}"), name.as_str(), Purpose::Client))
}

/// The files `STEM.pem` and `STEM-key.pem`.
struct Pair {
    certificate: PathBuf,
    key: PathBuf,
}

impl Pair {
    fn at(folder: &Path, stem: &str) -> Self {
        Self { certificate: folder.join(format!("{stem}.pem")), key: folder.join(format!("{stem}-key.pem")) }
    }

    fn read(&self) -> Result<Credential> {
        Credential::read(&self.certificate, &self.key)
    }

    /// Says what it did. The key is written first, so that an interrupted run can be repeated.
    fn make_if_missing(&self, sign: &dyn Fn(&PrivateKey) -> Result<Certificate>) -> Result<&'static str> {
        if self.certificate.exists() {
            return Ok("kept");
        }
        if !self.key.exists() {
            files::create(&self.key, PrivateKey::generate()?.to_pem()?.as_bytes(), PRIVATE)?;
        }
        let certificate = sign(&PrivateKey::read(&self.key)?)?;
        files::create(&self.certificate, pem::encode_certificates(&[certificate])?.as_bytes(), PUBLIC)?;
        Ok("wrote")
    }

    fn describe(&self, verb: &str, certificate: &Certificate) -> String {
        format!("{verb} {}, valid until {}", self.certificate.display(), rfc3339(certificate.not_after()))
    }
}

/// A certificate that was there already may not be what was asked for.
fn check_fits(certificate: &Certificate, authorities: &[Certificate], purpose: &Purpose) -> Result<()> {
    ensure!(authorities.iter().any(|authority| certificate.names_as_issuer(authority)), "it is from another CA");
    if let Purpose::Server(names, _) = purpose
        && let Some(missing) = names.iter().find(|name| !certificate.host_names().contains(name))
    {
        bail!("it is not valid for {missing}");
    }
    certificate.check_not_expired(SystemTime::now())
}
