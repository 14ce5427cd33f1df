//! Choosing between what the folder has and what the cluster has, so that nothing unseen is undone.

use anyhow::{Result, bail, ensure};

use super::compare::{self, Facts};
use super::folder::Folder;
use super::found::Found;
use super::record::{Seen, Setup};
use super::settings::{Changes, Settings};
use crate::admin::workload::NAME;
use crate::admin::{Say, machines};
use crate::pki::{CaPin, Certificate};

const EMPTY_MACHINES_FILE: &str = include_str!("../../../packaging/kubernetes/machines");
const MAX_CONFIG_MAP_BYTES: usize = 1 << 20;

pub struct Sides<'a> {
    pub folder: &'a Folder<'a>,
    pub found: &'a Found,
    pub seen: Option<&'a Seen>,
    /// Whether the cluster has come from what was seen. If not, what it lacks is no order.
    pub has_moved_on: bool,
}

impl Sides<'_> {
    pub fn check_same_cluster(&self, url: &str) -> Result<()> {
        let own = match self.seen {
            Some(seen) => (seen.cluster != self.found.uid).then(|| format!("{} at {}", seen.cluster, seen.url)),
            // Without a memory, `kubeadm` still shows that the folder has been applied to some cluster.
            None => (self.folder.read_settings()?.filter(|own| own.kubeadm.is_some() && self.found.secret.is_empty()))
                .filter(|_| self.found.setup.is_none())
                .map(|_| "that it was installed in".to_owned()),
        };
        let Some(own) = own else { return Ok(()) };
        bail!(
            "the folder belongs to the cluster {own}, and this is the cluster {} at {url}; is the kubeconfig's context \
             the right one? If this cluster replaces that one, give --rebuilt",
            self.found.uid
        )
    }

    /// The folder's certificates or, where it lacks the file, the cluster's.
    fn certificates(&self, name: &str, running: &[Certificate]) -> Result<Vec<Certificate>> {
        if self.folder.has_in_pki(name) { self.folder.read_certificates(name) } else { Ok(running.to_vec()) }
    }

    /// Keys are never taken into a folder that has its own, for they decide whom the node images trust.
    pub fn compare_keys(&self) -> Result<Vec<String>> {
        let authorities = self.certificates("ca.pem", &self.found.authorities)?;
        let own =
            compare::public_keys(&authorities, &self.certificates("server.pem", &self.found.server_certificates)?);
        let running = self.found.setup.as_ref().map(|setup| setup.public_keys.clone());
        let running = running.unwrap_or_else(|| compare::public_keys(&self.found.authorities, &[]));
        // One CA in common is enough, so that a rotation can add the new one and later remove the old one.
        ensure!(
            running.is_empty() || !running.is_disjoint(&compare::public_keys(&authorities, &[])),
            "the CA would be replaced, because the cluster's nodes trust one that is not in {}; is the kubeconfig's \
             context the right one? If so, use its own folder or an empty one, or to start afresh and rebuild every \
             image, first delete the Secret kube-system/{NAME}",
            self.folder.pki().display()
        );
        let seen = self.seen.map(|seen| seen.setup.public_keys.clone()).unwrap_or_default();
        Ok(compare::undone(&own, &running, &seen, self.has_moved_on && !running.is_empty()))
    }

    pub fn choose_settings(&self, changes: &Changes, undone: &mut Vec<String>, say: Say) -> Result<Settings> {
        let mut own = self.folder.read_settings()?;
        if let Some(Setup { settings: running, .. }) = &self.found.setup {
            let seen = self.seen.map(|seen| &seen.setup.settings).or(own.as_ref()).unwrap_or(running).facts();
            let only_cluster_has_changed = self.has_moved_on
                && running.facts() != seen
                && own.as_ref().is_some_and(|own| own.facts() == seen)
                && changes.applied_to(running.clone()).facts() == running.facts();
            match own.clone().filter(|_| !only_cluster_has_changed) {
                Some(own) => undone.extend(compare::undone(
                    &changes.applied_to(own).facts(),
                    &running.facts(),
                    &seen,
                    self.has_moved_on,
                )),
                None => {
                    let new: Vec<_> =
                        running.facts().into_iter().filter(|it| own.is_none() || !seen.contains(it)).collect();
                    say(&format!("the folder takes the cluster's settings: {}", new.join(" ")));
                    own = Some(running.clone());
                }
            }
        }
        let earlier = own.unwrap_or_default();
        let mut settings = changes.applied_to(earlier.clone());
        for dropped in earlier.san.iter().filter(|name| !settings.san.contains(name)) {
            say(&format!("warning: --san replaces the list, so images that use {dropped} may no longer join"));
        }
        if settings.san.is_empty() {
            let certificates = self.certificates("server.pem", &self.found.server_certificates)?;
            settings.san =
                certificates.iter().take(1).flat_map(Certificate::host_names).map(|it| it.to_string()).collect();
        }
        Ok(settings)
    }

    pub fn choose_machines(&self, own: Option<&str>, undone: &mut Vec<String>, say: Say) -> Result<String> {
        let (path, running) = (self.folder.machines(), self.found.record.machines());
        let seen = self.seen.map(|seen| seen.machines.as_str());
        let mut text = own.or(seen).or(running).unwrap_or(EMPTY_MACHINES_FILE);
        match (running, seen) {
            // Line by line, because git may have changed their ends.
            (Some(running), Some(seen)) if self.has_moved_on && text.lines().eq(seen.lines()) => {
                for change in compare::describe(text, running) {
                    say(&format!("{} takes a change from the cluster, which {change}", path.display()));
                }
                text = running;
            }
            (Some(running), Some(seen)) => {
                let [own, running, seen] = [text, running, seen].map(compare::lines);
                undone.extend(compare::undone(&own, &running, &seen, self.has_moved_on));
            }
            (Some(running), None) => {
                let [own, running] = [text, running].map(compare::bans_and_enrolments);
                undone.extend(compare::undone(&own, &running, &Facts::new(), false));
            }
            (None, _) => {}
        }
        ensure!(text.len() <= MAX_CONFIG_MAP_BYTES, "{} is over the 1 MiB that a ConfigMap holds", path.display());
        machines::check(text, &path, say).map(|_| text.to_owned())
    }

    /// Those that the folder's own file has dropped, now or in a run that did not get to lift them.
    pub fn dropped_bans(&self, own: &str, chosen: &str) -> Facts {
        let Some(seen) = self.seen else { return Facts::new() };
        let mut dropped = &compare::bans(&seen.machines) - &compare::bans(own);
        if self.found.record.is_as_left_by(seen) {
            dropped.extend(seen.bans_to_lift.clone());
        }
        &dropped - &compare::bans(chosen)
    }

    pub fn choose_cluster_cas(&self, published: &[Certificate], say: Say) -> Result<Vec<CaPin>> {
        let published: Vec<_> = published.iter().map(Certificate::pin).collect();
        let certificates = [self.folder.read_certificates("server.pem")?, self.found.server_certificates.clone()];
        let newest = certificates.iter().filter_map(|chain| chain.first()).max_by_key(|leaf| leaf.not_before());
        let Some(named) = newest.map(Certificate::named_cluster_cas).filter(|_| !self.folder.has_in_pki("ca-key.pem"))
        else {
            return Ok(published);
        };
        if let Some(pin) = published.iter().find(|pin| !named.contains(pin)) {
            let problem = format!(
                "the server's certificate does not name the cluster CA {pin}, and making it again needs the CA's key, \
                 {}/ca-key.pem",
                self.folder.pki().display()
            );
            // One that names none still lets new nodes join.
            ensure!(named.is_empty(), problem);
            say(&format!("warning: {problem}; until then, joined nodes follow no change of the cluster's CA"));
        }
        Ok(Vec::new())
    }
}
