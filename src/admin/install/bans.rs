//! Bringing the shut-out list in line with the machines file.

use anyhow::{Context, Result};

use super::state::Facts;
use crate::admin::calls::FailedCall;
use crate::admin::cluster_file::ClusterFile;
use crate::admin::roster::Roster;
use crate::admin::{Say, lines, shut_outs};
use crate::kube::shut_out::Cause;
use crate::kube::{Api, Part};

pub fn warn_of_unmatched(old: &str, new: &str, api: &Api, say: Say) -> Result<()> {
    let (old, mut added) = (lines::bans(old), lines::bans(new));
    added.retain(|ban| !old.contains(ban));
    if !added.is_empty() {
        let roster =
            Roster::read(api, new, Part::Metadata).context(FailedCall("cannot check the new bans".to_owned()))?;
        for ban in added.iter().filter(|ban| !roster.matches(ban)) {
            say(&format!("warning: the ban on {ban} matches no Node and no enrolment; is it mistyped?"));
        }
    }
    Ok(())
}

/// It needs no server. The file is read anew, because `unban` may have changed it meanwhile.
pub fn enforce(api: &Api) -> Result<()> {
    let machines = ClusterFile::read(api)?.unwrap_or_default().text;
    let bans = lines::bans(&machines);
    if bans.is_empty() {
        return Ok(());
    }
    let roster = Roster::read(api, &machines, Part::Metadata)?;
    let entries = roster.called_for(&bans);
    shut_outs::add_despite_lifting(api, &entries)?;
    // The list is one object, so the refusal of one name, a new one if there is any, proves the rest.
    let newest = entries.iter().max_by_key(|entry| !roster.list.has(&entry.name));
    newest.map_or(Ok(()), |entry| shut_outs::wait_until_refused(api, &entry.name))
}

pub fn lift(bans: &Facts, api: &Api, say: Say) -> Result<()> {
    let bans = bans.iter().map(|ban| ban.parse()).collect::<Result<Vec<_>>>()?;
    let freed = shut_outs::lift(api, &shut_outs::caused_by(&bans), say)?;
    shut_outs::confirm_lifted(api, &freed, say)
}

pub fn warn_of_leftovers(api: &Api, say: Say) -> Result<()> {
    let list = shut_outs::read(api)?;
    let has_line = shut_outs::caused_by(&lines::bans(&ClusterFile::read(api)?.unwrap_or_default().text));
    let leftovers = list.entries().iter().filter(|entry| entry.cause != Cause::ByHand && !has_line(entry));
    let mut names: Vec<_> = leftovers.map(|entry| &entry.name).collect();
    names.dedup();
    for name in names {
        let remedy = format!("add the line, or run `node-authorizer unban {name}`");
        say(&format!("warning: {name} stays shut out by a ban that has no line; {remedy}"));
    }
    Ok(())
}
