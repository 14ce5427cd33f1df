use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use argh::{ArgsInfo, FromArgs};
use log::warn;

use super::print;
use crate::base::failure::{Failure, OrFail};
use crate::base::files;
use crate::base::text::printable;
use crate::base::time::Deadline;
use crate::kube::Api;
use crate::kube::grant::{BUILT_IN, Grant};

/// Apply the server's RBAC and admission policies, as a cluster administrator.
#[derive(FromArgs, ArgsInfo)]
#[argh(subcommand, name = "grant")]
pub struct Flags {
    /// an administrator's kubeconfig; default: ~/.kube/config, or the pod's service account [$KUBECONFIG]
    #[argh(option, arg_name = "file")]
    kubeconfig: Option<PathBuf>,
    /// a user under which a server runs outside a pod; repeatable, and a later run replaces the list
    #[argh(option, arg_name = "name")]
    user: Vec<String>,
    /// a grant in YAML or JSON, in place of the built-in one
    #[argh(option, arg_name = "file")]
    file: Option<PathBuf>,
    /// print the grant, and apply nothing
    #[argh(switch)]
    print: bool,
}

impl Flags {
    pub fn run(self) -> Result<(), Failure> {
        let mut grant = self.read().or_misconfigured()?;
        grant.add_users(&self.user);
        if self.print {
            return print(grant.to_yaml().or_give_up()?.trim_end());
        }
        let at_home = std::env::home_dir().map(|home| home.join(".kube/config")).filter(|path| path.exists());
        let api = Api::connect(self.kubeconfig.or(at_home).as_deref()).or_misconfigured()?;
        let own_name = api.user_name(Deadline::after(Duration::from_secs(30)));
        let own_name = own_name.context("cannot use the Kubernetes API").or_give_up()?;
        if self.user.contains(&own_name) {
            warn!("{own_name} is your own user, which will be unable to create other Secrets or approve other CSRs");
        }
        grant
            .0
            .iter()
            .try_for_each(|object| object.rehearse(&api))
            .context("nothing was applied")
            .or_misconfigured()?;
        for object in &grant.0 {
            object.apply(&api).or_give_up()?;
            print(format_args!("applied {}", printable(&object.title)))?;
        }
        print(format_args!("{} object{} applied", grant.0.len(), if grant.0.len() == 1 { "" } else { "s" }))
    }

    fn read(&self) -> Result<Grant> {
        match &self.file {
            Some(path) => Grant::parse(&files::read_text(path)?).with_context(|| path.display().to_string()),
            None => Grant::parse(BUILT_IN),
        }
    }
}
