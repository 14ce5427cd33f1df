//! Applying the server's rights and policies.

use anyhow::Result;
use log::warn;

use super::{Kubeconfig, Say, calls, old_list};
use crate::base::failure::{Failure, OrFail};
use crate::kube::grant::Grant;
use crate::kube::shut_out;
use crate::kube::token_auth::{TokenAuthOff, Trials};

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
    calls::rehearse(api, &grant.0).map_err(calls::nothing_applied)?;
    for object in &grant.0 {
        object.apply(api).or_give_up()?;
        say(&format!("applied {}", object.title));
    }
    say(&format!("{} object{} applied", grant.0.len(), if grant.0.len() == 1 { "" } else { "s" }));
    // A grant from a file may have no list to carry the old one over to.
    if grant.0.iter().any(|object| object.name == shut_out::ROLE) {
        old_list::carry_over(api, say).or_give_up()?;
    }
    match Trials::default().check(api, calls::deadline()) {
        Err(error) if error.is::<TokenAuthOff>() => {
            return Err(error.context("no node can join yet")).or_misconfigured();
        }
        Err(error) => warn!("cannot check that the API server accepts bootstrap tokens: {error:#}"),
        Ok(()) => {}
    }
    Ok(())
}
