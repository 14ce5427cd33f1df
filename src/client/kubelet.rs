//! Whether kubelet has a working certificate, and telling it its name.

use std::fmt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};

use super::Config;
use crate::base::failure::{Failure, FailureKind};
use crate::base::files;
use crate::base::time::{Deadline, rfc3339};
use crate::identity::{Naming, Verifier};
use crate::kube::kubeconfig::Access;
use crate::pki::{Certificate, pem};
use crate::protocol::NodeName;

/// Where kOps and kubeadm keep kubelet's kubeconfig.
const KUBECONFIGS: [&str; 2] = ["/var/lib/kubelet/kubeconfig", "/etc/kubernetes/kubelet.conf"];

pub enum Standing {
    Ready(Box<Ready>),
    NeedsToken(anyhow::Error),
}

/// Kubelet will use this certificate, and ignore any token.
pub struct Ready {
    pub name: NodeName,
    pub kubeconfig: PathBuf,
    top_of_chain: Certificate,
    expires: SystemTime,
}

pub fn examine(config: &Config, verifier: &mut dyn Verifier) -> Result<Standing, Failure> {
    let (kubeconfig, chain) = match find_kubeconfig(config).and_then(|path| Ok((path, usable_chain(path)?))) {
        Ok(found) => found,
        Err(why) => return Ok(Standing::NeedsToken(why)),
    };
    let (Some(leaf), Some(top_of_chain)) = (chain.first(), chain.last().cloned()) else {
        return Ok(Standing::NeedsToken(anyhow!("{} has no client certificate", kubeconfig.display())));
    };
    let user = leaf.common_name().unwrap_or_default();
    let name = user.strip_prefix("system:node:").and_then(|name| name.parse::<NodeName>().ok());
    let own_name = own_name(config, verifier);
    match name.filter(|name| own_name.as_ref().is_none_or(|own| own == name)) {
        Some(name) => {
            let ready = Ready { name, kubeconfig: kubeconfig.to_owned(), top_of_chain, expires: leaf.not_after() };
            Ok(Standing::Ready(ready.into()))
        }
        None => Err(FailureKind::WrongConfiguration.because(anyhow!(
            "kubelet has a valid certificate for {user:?}, not for {}, and would ignore a token; {}",
            own_name.map_or("a node".to_owned(), |own| format!("the node {own}")),
            how_to_start_over(kubeconfig)
        ))),
    }
}

/// This machine's name, where it can be known without the network.
fn own_name(config: &Config, verifier: &mut dyn Verifier) -> Option<NodeName> {
    match config.source.naming {
        Naming::Server => None,
        // Kubelet is told the certificate's name, so a hostname that has changed does no harm.
        Naming::Asked if !config.name_is_explicit && config.kubelet_env.is_some() => None,
        Naming::Asked | Naming::ClientCertificate => {
            verifier.describe(Deadline::after(Duration::ZERO)).ok().map(|enrolment| enrolment.name)
        }
    }
}

/// If both layouts have a file, kubelet wrote the newer one last.
fn find_kubeconfig(config: &Config) -> Result<&Path> {
    let written = |path: &&'static str| Some((Path::new(path).metadata().ok()?.modified().ok()?, Path::new(*path)));
    let found = config.kubelet_kubeconfig.as_deref().or_else(|| Some(KUBECONFIGS.iter().filter_map(written).max()?.1));
    found.with_context(|| format!("there is no {}", KUBECONFIGS.join(" and no ")))
}

/// Kubelet's own test: the kubeconfig loads, the key matches, and no certificate has expired.
/// Like kubelet, it does not ask whether they have started, so a clock that is behind changes nothing.
fn usable_chain(kubeconfig: &Path) -> Result<Vec<Certificate>> {
    let credential = Access::read(kubeconfig)?.credential;
    let chain: Vec<_> = credential.iter().flat_map(|credential| credential.chain()).cloned().collect();
    for certificate in &chain {
        ensure!(
            certificate.check_not_expired(SystemTime::now()).is_ok(),
            "the certificate of {} expired at {}",
            kubeconfig.display(),
            rfc3339(certificate.not_after())
        );
    }
    Ok(chain)
}

pub fn how_to_start_over(kubeconfig: &Path) -> String {
    format!(
        "if it came with the image or from another cluster, remove {} and kubelet-client* in kubelet's certificate folder",
        kubeconfig.display()
    )
}

impl Ready {
    /// Only a doubt: some clusters sign clients and servers with different CAs.
    pub fn check_issuer(&self, config: &Config) -> Result<()> {
        let Ok(roots) = pem::read_certificates(&config.api_ca) else { return Ok(()) };
        ensure!(
            roots.iter().any(|root| self.top_of_chain.names_as_issuer(root)),
            "kubelet's certificate is not from a CA in {}; {}",
            config.api_ca.display(),
            how_to_start_over(&self.kubeconfig)
        );
        Ok(())
    }
}

impl fmt::Display for Ready {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (path, expires) = (self.kubeconfig.display(), rfc3339(self.expires));
        write!(
            formatter,
            "kubelet has a certificate for {} in {path}, valid until {expires}, and needs no token",
            self.name
        )
    }
}

/// systemd splits the variable into words and undoes quotes, so the path must have nothing to undo.
pub fn check_fits_environment_file(path: &Path) -> Result<()> {
    let is_plain = |character: char| character.is_alphanumeric() || "/._-+:@,=~".contains(character);
    ensure!(
        path.to_str().is_some_and(|text| text.chars().all(is_plain)),
        "with --kubelet-env, --kubeconfig cannot hold spaces, quotes or other characters that systemd interprets: {path:?}"
    );
    Ok(())
}

/// Writes `--kubelet-env`, unless it is right already.
pub fn hand_over_name(config: &Config, name: &NodeName) -> Result<()> {
    let Some(path) = &config.kubelet_env else { return Ok(()) };
    let content = format!(
        "NODE_AUTHORIZER_NODE_NAME={name}\n\
         NODE_AUTHORIZER_KUBELET_ARGS=\"--hostname-override={name} --bootstrap-kubeconfig={}\"\n",
        config.bootstrap_kubeconfig.display()
    );
    if files::read(path).is_ok_and(|present| *present == content.as_bytes()) {
        return Ok(());
    }
    files::replace(path, content.as_bytes())
}

/// Writing a token there would destroy kubelet's credential.
pub fn is_kubelets_own(path: &Path, kubelet_kubeconfig: Option<&Path>) -> bool {
    kubelet_kubeconfig.map_or_else(|| KUBECONFIGS.iter().any(|known| path == Path::new(known)), |own| path == own)
}
