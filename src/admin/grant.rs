//! Applying the server's rights and policies.

use anyhow::{Context, Result};
use log::warn;

use super::{Kubeconfig, Say};
use crate::base::failure::{Failure, OrFail};
use crate::kube::grant::Grant;

/// `users` are those that the grant was extended to.
pub fn apply(grant: &Grant, users: &[String], kubeconfig: &Kubeconfig, say: Say) -> Result<(), Failure> {
    let connection = kubeconfig.connect()?;
    let api = &connection.api;
    if users.contains(&connection.user) {
        warn!(
            "{} is your own user, which will be unable to create other Secrets or approve other CSRs",
            connection.user
        );
    }
    grant.0.iter().try_for_each(|object| object.rehearse(api)).context("nothing was applied").or_misconfigured()?;
    for object in &grant.0 {
        object.apply(api).or_give_up()?;
        say(&format!("applied {}", object.title));
    }
    say(&format!("{} object{} applied", grant.0.len(), if grant.0.len() == 1 { "" } else { "s" }));
    Ok(())
}
