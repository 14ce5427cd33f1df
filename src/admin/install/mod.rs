//! `install`: from a folder and a cluster to a running server, and to the files of a node image.
//!
//! `found` reads what the cluster has, and `plan` reconciles it with the folder by the rule in `state`. One write to
//! the cluster's machines file then decides between runs. `folder` writes files, and `bans` changes the shut-out list.

mod bans;
mod folder;
mod found;
mod plan;
mod settings;
mod state;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub use settings::Changes;

use self::folder::{ClientCertificate, Folder, ON_NODE};
use self::plan::Plan;
use self::state::{Facts, Seen};
use super::calls::{self, nothing_applied};
use super::certs::{self, CA_LIFETIME, Wanted};
use super::cluster_file::{ClusterFile, History};
use super::connection::Connection;
use super::workload::{NAME, SECRET_FILES};
use super::{Kubeconfig, Say, old_list, prerequisites, servers};
use crate::base::failure::{Failure, OrFail};
use crate::base::random;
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
        let mut plan = self.plan(&folder, &connection, say).map_err(nothing_applied)?;
        if self.dry_run {
            say("this was a dry run, and nothing was changed");
            return Ok(());
        }
        let decision = self.decide(&mut plan, &folder, &connection, say);
        let (seen, objects) = decision.map_err(nothing_applied)?;
        let api = &mut connection.api;
        save(&plan, &folder, say).and_then(|()| folder.write_seen(&seen)).or_give_up()?;
        apply_all(&objects, &seen.state.setup(), api, say).or_give_up()?;
        old_list::carry_over(api, say).or_give_up()?;
        bans::enforce(api).or_give_up()?;
        servers::nudge(api).or_give_up()?;

        if !timeout.is_zero() {
            wait_for_servers(api, kubeconfig, Deadline::after(timeout), say).or_give_up()?;
            bans::lift(&seen.bans_to_lift, api, say).or_give_up()?;
            folder.write_seen(&Seen { bans_to_lift: Facts::new(), ..seen }).or_give_up()?;
        } else if !seen.bans_to_lift.is_empty() {
            say("no ban is lifted until the servers have the file; run install again without --timeout 0s");
        }
        bans::warn_of_leftovers(api, say).or_give_up()?;
        if is_first_run { self.say_next_steps(&plan, &folder, say).or_give_up() } else { Ok(()) }
    }

    /// The objects as YAML. It fills the folder as `apply` does, and asks no cluster.
    pub fn render(&self, say: Say) -> Result<String> {
        let folder = Folder::open(&self.folder)?;
        let mut plan = Plan::make(&self.changes, &folder, None, say)?;
        self.make_certificates(&mut plan, &folder, say)?;
        // Applying this takes the history back to the folder's last run. So if it is stale, no newer folder takes what
        // it lacks for an order.
        let history = History::of(plan.seen.as_ref().map(|seen| seen.run.as_str()));
        let objects = plan.objects(record(&plan, history).object()?)?;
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
    fn plan(&self, folder: &Folder, connection: &Connection, say: Say) -> Result<Plan> {
        prerequisites::check(&connection.api, say)?;
        let plan = Plan::make(&self.changes, folder, Some(connection), say)?;
        plan.describe(say)?;
        bans::warn_of_unmatched(&plan.found.file.text, &plan.state.machines, &connection.api, say)?;
        Ok(plan)
    }

    /// Makes the certificates, has the API server judge every object, and then records the plan in the cluster unless
    /// somebody else was first. Gives what the folder must remember, and the objects in the order of applying them.
    fn decide(&self, plan: &mut Plan, folder: &Folder, to: &Connection, say: Say) -> Result<(Seen, Vec<Object>)> {
        folder.take_from_secret(&plan.found.secret, say)?;
        self.make_certificates(plan, folder, say)?;
        let objects = plan.objects(folder.secret(&plan.found.secret)?)?;
        calls::rehearse(&to.api, &objects)?;

        let mut file = plan.found.file.clone();
        let is_recorded = file.text == plan.state.machines && file.setup == Some(plan.state.setup());
        let mut run = plan.seen.as_ref().map(|seen| seen.run.clone()).unwrap_or_default();
        if !is_recorded || !plan.seen.as_ref().is_some_and(|seen| seen.is_current(&file)) {
            run = format!("{:08x}", random::number() as u32);
            file.history.add(&run);
            let stored = record(plan, file.history).store(&to.api)?;
            file = stored.context("somebody else has just changed the cluster's set-up; run install again")?;
        }
        let seen = Seen {
            cluster: plan.found.uid.clone(),
            url: to.server.to_string(),
            run,
            version: file.version,
            bans_to_lift: plan.bans_to_lift.clone(),
            state: plan.state.clone(),
        };
        Ok((seen, objects))
    }

    /// Only then does the plan know every key.
    fn make_certificates(&self, plan: &mut Plan, folder: &Folder, say: Say) -> Result<()> {
        let Plan { server_names, cluster_cas, .. } = plan;
        let wanted = Wanted { server_names, cluster_cas, machines: &self.machines, lifetime: CA_LIFETIME };
        certs::make_missing(&folder.pki(), &wanted, say)?;
        plan.state.public_keys = state::public_keys(&|name| folder.read_certificates(name))?;
        Ok(())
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

/// The cluster's file as the plan wants it.
fn record(Plan { state, found, .. }: &Plan, history: History) -> ClusterFile {
    let (text, version) = (state.machines.clone(), found.file.version.clone());
    ClusterFile { text, setup: Some(state.setup()), history, unbanned: found.file.unbanned.clone(), version }
}

fn save(plan: &Plan, folder: &Folder, say: Say) -> Result<()> {
    folder.save(
        &plan.state.settings,
        Some(plan.state.machines.as_str()).filter(|_| plan.replaces_own_machines),
        say,
    )?;
    folder.write_node_files(&plan.node_image()?, say)
}

/// It stops as soon as a later run has recorded another set-up, so as not to undo that one's work.
fn apply_all(objects: &[Object], setup: &str, api: &Api, say: Say) -> Result<()> {
    let check_still_decided = || {
        let is_ours = ClusterFile::read(api)?.unwrap_or_default().setup.as_deref() == Some(setup);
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

/// `api` is replaced if its credential expires meanwhile.
fn wait_for_servers(api: &mut Api, kubeconfig: &Kubeconfig, deadline: Deadline, say: Say) -> Result<()> {
    let look = |api: &Api| match servers::obstacles_to_rollout(api)? {
        none if none.is_empty() => servers::obstacles_to_file(api, say),
        obstacles => Ok(obstacles),
    };
    let waited = servers::wait(deadline, say, &mut || {
        look(api).or_else(|_| {
            *api = kubeconfig.connect().map_err(|failure| failure.error)?.api;
            look(api)
        })
    });
    waited.context("the objects are applied, but the servers are not ready")?;
    say("the servers are ready, and have the machines file");
    Ok(())
}
