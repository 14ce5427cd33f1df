//! Bringing the shut-out list in line with the machines file.

use anyhow::Result;

use super::compare;
use crate::admin::cluster_file::ClusterFile;
use crate::admin::{Say, calls, shut_outs};
use crate::identity::check_identity;
use crate::inventory::Machines;
use crate::kube::Api;
use crate::kube::shut_out::{Cause, ShutOutList};

pub fn warn_of_unmatched(old: &str, new: &str, api: &Api, say: Say) -> Result<()> {
    let (old, machines) = (compare::bans(old), Machines::parse(new, check_identity)?);
    let added: Vec<_> = machines.bans().filter(|ban| !old.contains(&ban.to_string())).collect();
    if !added.is_empty() {
        let (nodes, list) = (calls::nodes(api)?, ShutOutList::read(api, calls::deadline())?.unwrap_or_default());
        for ban in added.iter().filter(|ban| !shut_outs::is_matched(ban, &machines, &nodes, &list)) {
            say(&format!("warning: the ban on {ban} matches no Node and no enrolment; is it mistyped?"));
        }
    }
    Ok(())
}

/// It needs no server. The file is read anew, because `unban` may have changed it meanwhile.
pub fn enforce(earlier_file: &str, api: &Api) -> Result<()> {
    let (listed, machines) = (shut_outs::read(api)?, cluster_machines(api)?);
    if machines.bans().next().is_none() {
        return Ok(());
    }
    let entries = shut_outs::called_for(&machines, &calls::nodes(api)?);
    let earlier = compare::bans(earlier_file);
    match machines.bans().all(|ban| earlier.contains(&ban.to_string())) {
        true => shut_outs::add(api, &entries)?,
        false => shut_outs::add_despite_lifting(api, &entries)?,
    }
    // The list is one object, so the refusal of one name, a new one if there is any, proves the rest.
    let newest = entries.iter().max_by_key(|entry| !listed.has(&entry.name));
    newest.map_or(Ok(()), |entry| shut_outs::wait_until_refused(api, &entry.name))
}

/// Every server must have the new file by now, or it would put the names back.
pub fn lift(bans: &[String], api: &Api, say: Say) -> Result<()> {
    let lines: String = bans.iter().map(|ban| format!("ban {ban}\n")).collect();
    let dropped = Machines::parse(&lines, check_identity)?;
    let lifted = shut_outs::lift(api, &|entry| shut_outs::has_line(entry, &dropped))?;
    shut_outs::confirm_lifted(api, &lifted)?;
    let list = shut_outs::read(api)?;
    for name in compare::Facts::from_iter(lifted.iter().map(|entry| entry.name.to_string())) {
        let state = if list.has(&name.parse()?) { "stays shut out by another ban" } else { "is no longer shut out" };
        say(&format!("{name} {state}"));
    }
    Ok(())
}

pub fn warn_of_leftovers(api: &Api, say: Say) -> Result<()> {
    let (list, machines) = (shut_outs::read(api)?, cluster_machines(api)?);
    let mut names: Vec<_> = (list.entries().iter())
        .filter(|entry| entry.cause != Cause::ByHand && !shut_outs::has_line(entry, &machines))
        .map(|entry| &entry.name)
        .collect();
    names.dedup();
    for name in names {
        say(&format!(
            "warning: {name} stays shut out by a ban that has no line; add the line, or run `node-authorizer unban {name}`"
        ));
    }
    Ok(())
}

fn cluster_machines(api: &Api) -> Result<Machines> {
    ClusterFile::read(api)?.map_or_else(|| Ok(Machines::default()), |file| file.parse())
}
