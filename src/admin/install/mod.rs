//! `install`: from a folder and a cluster to a running server, and to the files of a node image.
//!
//! `found` reads what the cluster has, `plan` decides and checks, `folder` writes files, and `rollout` waits.

mod folder;
mod found;
mod plan;
mod rollout;
mod settings;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

pub use plan::Changes;

use self::folder::{ClientCertificate, Folder, ON_NODE};
use self::found::Found;
use self::plan::Plan;
use super::certs::{self, CA_LIFETIME, Wanted};
use super::connection::Connection;
use super::workload::{NAME, SECRET_FILES};
use super::{Kubeconfig, Say, prerequisites};
use crate::base::failure::{Failure, OrFail};
use crate::kube::Api;
use crate::kube::grant::Options;
use crate::kube::manifest::{self, Object};
use crate::protocol::NodeName;

pub struct Install {
    pub folder: PathBuf,
    pub changes: Changes,
    /// The machines to make an `x509` certificate for.
    pub machines: Vec<NodeName>,
}

impl Install {
    /// With a `timeout` of zero, it does not wait for the pods.
    pub fn apply(&self, kubeconfig: &Kubeconfig, timeout: Duration, say: Say) -> Result<(), Failure> {
        let folder = Folder::open(&self.folder).or_misconfigured()?;
        let Connection { mut api, server, user } = kubeconfig.connect()?;
        say(&format!("installing in {server} as {user}"));
        let Prepared { plan, objects, last_objects } = (|| {
            prerequisites::check(&api, say)?;
            let found = Found::read(&api)?;
            let plan = Plan::make(&self.changes, &folder, &found, Some(&server), say)?;
            self.prepare(plan, &folder, &found, &api, say)
        })()
        .context("nothing was applied")
        .or_misconfigured()?;

        apply_all(&objects, &api, say).or_give_up()?;
        if !timeout.is_zero() {
            rollout::wait(&mut api, kubeconfig, timeout, say)?;
        }
        if !last_objects.is_empty() {
            if rollout::Progress::read(&api).or_give_up()?.is_complete {
                apply_all(&last_objects, &api, say).or_give_up()?;
            } else {
                say("serving certificates are not granted yet; run install again once the servers are up to date");
            }
        }
        self.say_next_steps(&plan, &folder, say).or_give_up()
    }

    /// The objects as YAML. It fills the folder as `apply` does, and asks no cluster.
    pub fn render(&self, say: Say) -> Result<String> {
        let folder = Folder::open(&self.folder)?;
        let plan = Plan::make(&self.changes, &folder, &Found::default(), None, say)?;
        let mut objects = plan.grant(plan.grant_options())?;
        objects.extend(plan.workload()?);
        self.make_certificates(&plan, &folder, say)?;
        save(&plan, &folder, say)?;
        Ok(format!(
            "# The Secret holds a key, so it is not here. Create it once, in the folder's pki/:\n\
             #   kubectl -n kube-system create secret generic {NAME} --from-file={}\n{}",
            SECRET_FILES.join(","),
            manifest::to_yaml(&objects)?
        ))
    }

    /// Fills the folder, and has the API server judge every object.
    fn prepare(&self, plan: Plan, folder: &Folder, found: &Found, api: &Api, say: Say) -> Result<Prepared> {
        // The grant for serving certificates changes a policy that an older server insists on. So a running server
        // is replaced under the default grant first.
        let wanted = plan.grant_options();
        let servers_go_first =
            wanted.serving_certificates && !found.grants_serving_certificates && found.settings.is_some();
        let (mut objects, last_objects) = match servers_go_first {
            true => (plan.grant(Options::default())?, plan.grant(wanted)?),
            false => (plan.grant(wanted)?, Vec::new()),
        };
        let workload = plan.workload()?;
        self.make_certificates(&plan, folder, say)?;
        objects.push(folder.secret()?);
        objects.extend(workload);
        objects.iter().chain(&last_objects).try_for_each(|object| object.rehearse(api))?;
        save(&plan, folder, say)?;
        Ok(Prepared { plan, objects, last_objects })
    }

    fn make_certificates(&self, plan: &Plan, folder: &Folder, say: Say) -> Result<()> {
        let wanted = Wanted {
            server_names: &plan.server_names,
            cluster_cas: &[],
            machines: &self.machines,
            lifetime: CA_LIFETIME,
        };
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
        let machines = folder.machines();
        say(&format!("`node-authorizer machines {}` shows who has joined and who is waiting.", machines.display()));
        say(&format!("To enrol, label or ban a machine, edit that file and run `{again}`."));
        Ok(())
    }
}

struct Prepared {
    plan: Plan,
    /// In the order of applying them.
    objects: Vec<Object>,
    /// What must wait until every server is up to date.
    last_objects: Vec<Object>,
}

fn save(plan: &Plan, folder: &Folder, say: Say) -> Result<()> {
    folder.save(&plan.settings, &plan.machines, say)?;
    folder.write_node_files(&plan.node_image()?, say)
}

fn apply_all(objects: &[Object], api: &Api, say: Say) -> Result<()> {
    let mut unchanged = 0;
    for object in objects {
        let before = object.revision(api)?;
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
    Ok(())
}
