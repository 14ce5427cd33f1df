use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use argh::{ArgsInfo, FromArgs};

use super::items;
use crate::base::failure::{Failure, OrFail};
use crate::base::files::{self, PRIVATE, PUBLIC};
use crate::base::random;
use crate::base::time::{parse_duration, rfc3339};
use crate::pki::{Authority, Certificate, Credential, HostName, PrivateKey, Purpose, pem};
use crate::protocol::{DEFAULT_CLIENT_COMMON_NAME, NodeName, SERVER_COMMON_NAME};
use crate::server::binding;

/// An image that was baked years ago must still join.
const TEN_YEARS: Duration = Duration::from_secs(3650 * 24 * 3600);

/// Make a CA, and server, shared client and machine certificates. What exists is kept; delete a certificate to have it
/// issued again for its key.
#[derive(FromArgs, ArgsInfo)]
#[argh(subcommand, name = "certs")]
pub struct Flags {
    /// the folder for the files
    #[argh(option, arg_name = "folder")]
    dir: PathBuf,
    /// a name or address under which nodes reach the server; repeatable; makes server.pem
    #[argh(option, arg_name = "name")]
    san: Vec<String>,
    /// a node name, for the x509 source; repeatable; makes machines/NAME.pem
    #[argh(option, arg_name = "name")]
    machine: Vec<String>,
    /// how long new certificates last, within the CA's ten years; default: as long as the CA
    #[argh(option, arg_name = "duration", from_str_fn(parse_duration), default = "TEN_YEARS")]
    lifetime: Duration,
}

impl Flags {
    pub fn run(self) -> Result<(), Failure> {
        self.make_all().or_misconfigured()
    }

    fn make_all(&self) -> Result<()> {
        let names = items(&self.san).map(str::parse).collect::<Result<Vec<HostName>>>().context("--san")?;
        let machines = items(&self.machine).map(machine_name).collect::<Result<Vec<_>>>().context("--machine")?;
        ensure!(!self.lifetime.is_zero(), "--lifetime must be above zero");

        // CAs with different names can share a bundle while one replaces the other.
        let ca_name = format!("node-authorizer CA {:08x}", random::number() as u32);
        let ca = make(&self.dir, "ca", &|key| Authority::self_signed(&ca_name, key, TEN_YEARS))?;
        let ca = Authority::new(ca).with_context(|| self.dir.join("ca.pem").display().to_string())?;
        let issue = |stem: &str, common_name: &str, purpose: Purpose| {
            let made = make(&self.dir, stem, &|key| ca.issue(common_name, key, &purpose, self.lifetime))?;
            check_kept(&made.leaf, &ca, &purpose)
                .with_context(|| format!("delete {}/{stem}.pem to have it issued again", self.dir.display()))
        };
        issue("client", DEFAULT_CLIENT_COMMON_NAME, Purpose::Client)?;
        if !names.is_empty() {
            issue("server", SERVER_COMMON_NAME, Purpose::Server(&names))?;
        }
        machines.iter().try_for_each(|name| issue(&format!("machines/{name}"), name.as_str(), Purpose::Client))
    }
}

fn machine_name(text: &str) -> Result<NodeName> {
    let name: NodeName = text.parse()?;
    ensure!(![DEFAULT_CLIENT_COMMON_NAME, SERVER_COMMON_NAME].contains(&name.as_str()), "the name {name} is reserved");
    ensure!(!name.as_str().ends_with("-key"), "a name cannot end in -key: {name}.pem is the place of another's key");
    binding::check_can_bind(&name)?;
    Ok(name)
}

/// Makes whichever of `STEM.pem` and `STEM-key.pem` is missing. The key goes first, so that an
/// interrupted run can be repeated.
fn make(folder: &Path, stem: &str, sign: &dyn Fn(&PrivateKey) -> Result<Certificate>) -> Result<Credential> {
    let (path, key_path) = (folder.join(format!("{stem}.pem")), folder.join(format!("{stem}-key.pem")));
    let (verb, credential) = if path.exists() {
        ("kept", Credential::read(&path, &key_path)?)
    } else {
        if !key_path.exists() {
            files::create(&key_path, PrivateKey::generate()?.to_pem()?.as_bytes(), PRIVATE)?;
        }
        let key = PrivateKey::read(&key_path)?;
        let leaf = sign(&key)?;
        files::create(&path, pem::encode_certificates(std::slice::from_ref(&leaf))?.as_bytes(), PUBLIC)?;
        ("wrote", Credential { leaf, others: Vec::new(), key })
    };
    let line = format!("{verb} {}, valid until {}", path.display(), rfc3339(credential.leaf.not_after()));
    super::print(line).map_err(|failure| failure.error)?;
    Ok(credential)
}

/// A certificate that was there already may not be what was asked for.
fn check_kept(certificate: &Certificate, ca: &Authority, purpose: &Purpose) -> Result<()> {
    ensure!(certificate.names_as_issuer(&ca.credential().leaf), "it is from another CA");
    if let Purpose::Server(names) = purpose
        && let Some(missing) = names.iter().find(|name| !certificate.host_names().contains(name))
    {
        bail!("it is not valid for {missing}");
    }
    certificate.check_not_expired(SystemTime::now())
}
