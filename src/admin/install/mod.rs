//! `install`: from a folder and a cluster to a running server, and to the files of a node image.
//!
//! `found` reads what the cluster has, `sides` reconciles it with the folder, and `plan` checks the result. `record`
//! then decides between runs, `folder` writes files, `rollout` waits, and `bans` changes the shut-out list.

mod bans;
mod compare;
mod folder;
mod found;
mod plan;
mod record;
mod rollout;
mod settings;
mod sides;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub use settings::Changes;

use self::folder::{ClientCertificate, Folder, ON_NODE};
use self::found::Found;
use self::plan::Plan;
use self::record::{Record, Seen};
use super::certs::{self, CA_LIFETIME, Wanted};
use super::connection::Connection;
use super::workload::{NAME, SECRET_FILES};
use super::{Kubeconfig, Say, cluster_file, old_list, prerequisites};
use crate::base::failure::{Failure, OrFail};
use crate::base::time::Deadline;
use crate::kube::Api;
use crate::kube::manifest::{self, Object};
use crate::protocol::NodeName;

pub struct Install {
    pub folder: PathBuf,
    pub changes: Changes,
    pub dry_run: bool,
    /// The machines to make an `x509` certificate for.
    pub machines: Vec<NodeName>,
}

impl Install {
    /// With a `timeout` of zero, it does not wait for the pods, and so lifts no ban.
    pub fn apply(&self, kubeconfig: &Kubeconfig, timeout: Duration, say: Say) -> Result<(), Failure> {
        let folder = Folder::open(&self.folder).or_misconfigured()?;
        let mut connection = kubeconfig.connect()?;
        say(&format!("installing in {} as {}", connection.server, connection.user));
        let is_first_run = folder.read_settings().or_misconfigured()?.is_none();
        let (plan, found) = self.plan(&folder, &connection, say).context("nothing was applied").or_misconfigured()?;
        if self.dry_run {
            say("this was a dry run, and nothing was changed");
            return Ok(());
        }
        let decision = self.decide(&plan, &folder, &found, &connection, say);
        let (seen, objects) = decision.context("nothing was applied").or_misconfigured()?;
        let api = &mut connection.api;
        save(&plan, &folder, say).and_then(|()| folder.write_seen(&seen)).or_give_up()?;
        apply_all(&objects, &seen, api, say).or_give_up()?;
        old_list::carry_over(api, say)
            .and_then(|()| bans::enforce(found.record.machines().unwrap_or_default(), api))
            .or_give_up()?;
        cluster_file::nudge_servers(api).or_give_up()?;

        if !timeout.is_zero() {
            let deadline = Deadline::after(timeout);
            rollout::wait(api, kubeconfig, deadline, say)?;
            cluster_file::wait_for_servers(api, deadline, say).or_give_up()?;
            bans::lift(&seen.bans_to_lift, api, say).or_give_up()?;
            folder.write_seen(&Seen { bans_to_lift: Vec::new(), ..seen }).or_give_up()?;
        } else if !seen.bans_to_lift.is_empty() {
            say("no ban is lifted until the servers have the file; run install again without --timeout 0s");
        }
        bans::warn_of_leftovers(api, say).or_give_up()?;
        if is_first_run { self.say_next_steps(&plan, &folder, say).or_give_up() } else { Ok(()) }
    }

    /// The objects as YAML. It fills the folder as `apply` does, and asks no cluster.
    pub fn render(&self, say: Say) -> Result<String> {
        let folder = Folder::open(&self.folder)?;
        let plan = Plan::make(&self.changes, &folder, &Found::default(), None, say)?;
        self.make_certificates(&plan, &folder, say)?;
        let setup = plan.setup(&folder)?.to_text()?;
        // Applying this takes the history back to the folder's last run. So if it is stale, no newer folder takes what
        // it lacks for an order.
        let history = plan.seen.as_ref().map_or("", |seen| &seen.run);
        let mut objects = plan.grant()?;
        objects.push(Record::object(&plan.machines, &setup, history)?);
        objects.extend(plan.workload(&setup)?);
        save(&plan, &folder, say)?;
        Ok(format!(
            "# The Secret holds a key, so it is not here. Create it once, in the folder's pki/:\n\
             #   node-authorizer certs --dir . --cluster-ca THE-CLUSTERS-CA.pem\n\
             #   kubectl -n kube-system create secret generic {NAME} --from-file={}\n{}",
            SECRET_FILES.join(","),
            manifest::to_yaml(&objects)?
        ))
    }

    /// Says what would change, and changes nothing.
    fn plan(&self, folder: &Folder, connection: &Connection, say: Say) -> Result<(Plan, Found)> {
        let found = Found::read(&connection.api)?;
        prerequisites::check(&connection.api, say)?;
        let plan = Plan::make(&self.changes, folder, &found, Some(connection), say)?;
        plan.describe(&found).iter().for_each(|change| say(change));
        bans::warn_of_unmatched(found.record.machines().unwrap_or_default(), &plan.machines, &connection.api, say)?;
        Ok((plan, found))
    }

    /// Makes the certificates, has the API server judge every object, and then records the plan in the cluster unless
    /// somebody else was first. Gives what the folder must remember, and the objects in the order of applying them.
    fn decide(
        &self,
        plan: &Plan,
        folder: &Folder,
        found: &Found,
        connection: &Connection,
        say: Say,
    ) -> Result<(Seen, Vec<Object>)> {
        folder.take_from_secret(found, say)?;
        self.make_certificates(plan, folder, say)?;
        let setup = plan.setup(folder)?;
        let setup_text = setup.to_text()?;
        let mut objects = plan.grant()?;
        objects.push(folder.secret(found)?);
        objects.extend(plan.workload(&setup_text)?);
        objects.iter().try_for_each(|object| object.rehearse(&connection.api))?;

        let mut record = found.record.clone();
        let is_recorded = plan.seen.as_ref().is_some_and(|seen| record.is_as_left_by(seen))
            && record.machines() == Some(&plan.machines)
            && record.metadata.setup() == Some(&setup_text);
        if !is_recorded {
            let stored = record.replace(&plan.machines, &setup_text, &connection.api)?;
            record = stored.context("somebody else has just changed the cluster's set-up; run install again")?;
        }
        let seen = Seen {
            cluster: found.uid.clone(),
            url: connection.server.to_string(),
            run: record.runs().take(1).collect(),
            version: record.metadata.resource_version,
            bans_to_lift: plan.bans_to_lift.clone(),
            setup,
            machines: plan.machines.clone(),
        };
        Ok((seen, objects))
    }

    fn make_certificates(&self, plan: &Plan, folder: &Folder, say: Say) -> Result<()> {
        let Plan { server_names, cluster_cas, .. } = plan;
        let wanted = Wanted { server_names, cluster_cas, machines: &self.machines, lifetime: CA_LIFETIME };
        certs::make_missing(&folder.pki(), &wanted, say)
    }

    fn say_next_steps(&self, plan: &Plan, folder: &Folder, say: Say) -> Result<()> {
        let again = format!("node-authorizer install --dir {}", self.folder.display());
        say("");
        say(&format!(
            "Next, install the package in a node image, and copy {}/ to its {ON_NODE}.",
            folder.node().display()
        ));
        if plan.node_image()?.certificate == ClientCertificate::PerMachine {
            say(&format!("`{again} --machine NAME` makes a machine's certificate and key."));
            say(&format!("Give them to that machine as client.pem and client-key.pem in {ON_NODE}."));
        }
        say("`node-authorizer machines` shows who has joined and who is waiting.");
        say(&format!("To enrol or label a machine, edit {} and run `{again}`.", folder.machines().display()));
        Ok(())
    }
}

fn save(plan: &Plan, folder: &Folder, say: Say) -> Result<()> {
    folder.save(&plan.settings, Some(plan.machines.as_str()).filter(|_| plan.replaces_own_machines), say)?;
    folder.write_node_files(&plan.node_image()?, say)
}

/// It stops as soon as a later run has recorded another set-up, so as not to undo that one's work.
fn apply_all(objects: &[Object], seen: &Seen, api: &Api, say: Say) -> Result<()> {
    let setup = seen.setup.to_text()?;
    let check_still_decided = || {
        let is_ours = Record::read(api)?.metadata.setup() == Some(&setup);
        ensure!(is_ours, "a later run has changed the settings; run install again, to be sure that they hold");
        Ok(())
    };
    let mut unchanged = 0;
    for object in objects {
        let before = object.revision(api)?;
        check_still_decided()?;
        object.apply(api)?;
        match before {
            None => say(&format!("created {}", object.title)),
            _ if object.revision(api)? != before => say(&format!("changed {}", object.title)),
            _ => unchanged += 1,
        }
    }
    if unchanged > 0 {
        say(&format!("{unchanged} of {} objects were up to date", objects.len()));
    }
    check_still_decided()
}
