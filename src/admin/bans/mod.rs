//! `ban` and `unban`. `plan` decides what they change, `lines` edits the file's text, and `theft` says what is left.
//!
//! Both can be run again after a failure. A shut-out comes before its line and goes after it, so whichever step fails,
//! the node is not let in by mistake.

mod lines;
mod plan;
mod theft;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use log::warn;

use self::plan::{Change, Facts};
use super::cluster_file::{self, ClusterFile, TITLE};
use super::old_list::OldList;
use super::{Kubeconfig, Say, calls, shut_outs};
use crate::base::failure::{Failure, OrFail};
use crate::base::time::Deadline;
use crate::identity::check_identity;
use crate::inventory::enrolments;
use crate::kube::Api;
use crate::kube::shut_out::ShutOutList;
use crate::protocol::Ban;

const UNCHANGED: &str = "nothing was changed";

pub fn ban(targets: &[String], force: bool, kubeconfig: &Kubeconfig, say: Say) -> Result<(), Failure> {
    let (api, targets, facts) = prepare(targets, kubeconfig, say)?;
    let change = facts.plan_ban(&targets, force, say).context(UNCHANGED).or_misconfigured()?;
    shut_outs::add(&api, &change.entries).context(UNCHANGED).or_give_up()?;
    let has_file = cluster_file::edit(&api, &|text| lines::add(text, &change.lines))
        .context("the shut-out list has the ban, but the machines file does not")
        .or_give_up()?;
    say_lines(&change, has_file, ["in", "add this to"], say);
    confirm_ban(&api, &change, has_file, say).or_give_up()?;
    // The ban holds by now, so no failure of what follows may say otherwise.
    if let Err(error) = cluster_file::nudge_servers(&api) {
        warn!("the servers may take a minute or two to see the file: {error:#}");
    }
    for name in change.names.iter().filter(|name| facts.node(name).is_some()) {
        theft::say_next_steps(&api, name, say);
    }
    Ok(())
}

fn confirm_ban(api: &Api, change: &Change, has_file: bool, say: Say) -> Result<()> {
    ensure!(has_file || !change.names.is_empty(), "{UNCHANGED}: there is no name to shut out, and no file to edit");
    shut_outs::add_despite_lifting(api, &change.entries)?;
    for name in &change.names {
        shut_outs::wait_until_refused(api, name)?;
        say(&format!("{name} is shut out: the API server refuses its writes"));
    }
    Ok(())
}

pub fn unban(targets: &[String], timeout: Duration, kubeconfig: &Kubeconfig, say: Say) -> Result<(), Failure> {
    let (api, targets, facts) = prepare(targets, kubeconfig, say)?;
    // Applying the output of `--print` leaves the old list in force.
    if !OldList::read(&api).or_give_up()?.unwrap_or_default().entries().is_empty() {
        let remedy = "run `node-authorizer install` or `grant`, to carry over the shut-outs of version 0.2";
        return Err(anyhow!("{UNCHANGED}; first {remedy}")).or_misconfigured();
    }
    let change = facts.plan_unban(&targets).context(UNCHANGED).or_misconfigured()?;
    lift(&api, &change, timeout, say).or_give_up()
}

fn lift(api: &Api, change: &Change, timeout: Duration, say: Say) -> Result<()> {
    let has_file = cluster_file::edit(api, &|text| lines::remove(text, &change.lines))?;
    say_lines(change, has_file, ["no longer in", "this must not be in"], say);
    cluster_file::wait_for_servers(api, Deadline::after(timeout), say).context("no shut-out is lifted yet")?;
    shut_outs::lift(api, &|entry| change.entries.contains(entry))?;
    shut_outs::confirm_lifted(api, &change.entries)?;
    for name in &change.names {
        shut_outs::wait_until_allowed(api, name)?;
        say(&format!("{name} can write"));
    }
    Ok(())
}

fn prepare(targets: &[String], kubeconfig: &Kubeconfig, say: Say) -> Result<(Api, Vec<Ban>, Facts), Failure> {
    if targets.is_empty() {
        return Err(anyhow!("give at least one node name or identity")).or_misconfigured();
    }
    let targets = targets.iter().map(|target| lines::parse(target)).collect::<Result<_>>().or_misconfigured()?;
    let connection = kubeconfig.connect()?;
    let api = connection.api;
    say(&format!("in {} as {}", connection.server, connection.user));
    let list = ShutOutList::read(&api, calls::deadline()).or_give_up()?;
    let list = list.context(shut_outs::NO_GRANT).context(UNCHANGED).or_misconfigured()?;
    let file = ClusterFile::read(&api).or_give_up()?;
    let facts = Facts {
        list,
        nodes: calls::nodes(&api).or_give_up()?,
        enrolments: file.iter().flat_map(|file| enrolments(&file.text, check_identity)).collect(),
        machines: file.map(|file| file.parse()).transpose().map(Option::unwrap_or_default),
    };
    Ok((api, targets, facts))
}

fn say_lines(change: &Change, has_file: bool, [done, to_do]: [&str; 2], say: Say) {
    let place = if has_file { format!("{done} {TITLE}") } else { format!("{to_do} each server's machines file") };
    change.lines.iter().for_each(|ban| say(&format!("{place}: ban {ban}")));
}
