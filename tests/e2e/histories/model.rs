//! What should be true, given only what has been done and what the commands have answered. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::file::File;
use super::steps::{NAMES, Name};
use crate::support::Writes;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    NeverBanned,
    /// A command that bans it has exited with 0, and none that may have lifted the ban has run since.
    Banned,
    /// Nothing is promised: a command has failed halfway, or a server with an old file may bring a lifted ban back.
    Unsure,
}

impl Standing {
    pub fn writes(self) -> Option<Writes> {
        match self {
            Self::NeverBanned => Some(Writes::Accepted),
            Self::Banned => Some(Writes::ShutOut),
            Self::Unsure => None,
        }
    }
}

/// What one command asks for.
#[derive(Clone)]
pub struct Order {
    pub name: Name,
    pub kind: OrderKind,
    pub adds: Option<String>,
    pub removes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum OrderKind {
    Enrol,
    Ban,
    Lift,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// Exit status 0.
    Done,
    /// Exit status 2, which promises that nothing has changed.
    Refused,
    Unknown,
}

#[derive(Clone)]
struct State {
    standings: BTreeMap<Name, Standing>,
    /// Statements that a command has stored with exit status 0, and that nobody has asked to remove since.
    promised: BTreeSet<String>,
    /// Those of them that a restore of etcd has not taken out of the cluster's file.
    in_cluster: BTreeSet<String>,
}

pub struct Model {
    now: State,
    at_snapshot: State,
    /// The cluster's file, each time that it has changed.
    versions: Vec<File>,
    cut_files: Vec<File>,
}

impl Model {
    pub fn new(first_file: &File) -> Self {
        let promised: BTreeSet<_> = first_file.statements().map(str::to_owned).collect();
        let standings = NAMES.map(|name| (name, Standing::NeverBanned)).into();
        let now = State { standings, in_cluster: promised.clone(), promised };
        Self { at_snapshot: now.clone(), now, versions: vec![first_file.clone()], cut_files: Vec::new() }
    }

    pub fn standing(&self, name: &str) -> Standing {
        self.now.standings[name]
    }

    /// While the command for this order runs, and after it has failed halfway.
    pub fn standing_during(&self, order: &Order) -> Standing {
        match (order.kind, self.standing(order.name)) {
            (OrderKind::Ban, Standing::NeverBanned) | (OrderKind::Lift, Standing::Banned) => Standing::Unsure,
            (_, unchanged) => unchanged,
        }
    }

    pub fn note(&mut self, order: &Order, outcome: Outcome) {
        if outcome == Outcome::Refused {
            return;
        }
        let is_banned = outcome == Outcome::Done && order.kind == OrderKind::Ban;
        let standing = if is_banned { Standing::Banned } else { self.standing_during(order) };
        self.now.standings.insert(order.name, standing);
        for statements in [&mut self.now.promised, &mut self.now.in_cluster] {
            statements.retain(|statement| !order.removes.contains(statement));
            statements.extend(order.adds.clone().filter(|_| outcome == Outcome::Done));
        }
    }

    pub fn note_snapshot(&mut self) {
        self.at_snapshot = self.now.clone();
    }

    /// A ban that is newer than the snapshot is gone, until [`Self::note_shut_out_again`].
    pub fn note_restore(&mut self) {
        for (name, standing) in &mut self.now.standings {
            if *standing != self.at_snapshot.standings[name] {
                *standing = Standing::Unsure;
            }
        }
        self.now.in_cluster = &self.now.promised & &self.at_snapshot.in_cluster;
    }

    pub fn note_shut_out_again(&mut self, name: Name) {
        self.now.standings.insert(name, Standing::Banned);
    }

    pub fn note_cluster_file(&mut self, file: File) {
        if self.cluster_file() != &file {
            self.versions.push(file);
        }
    }

    pub fn note_cut_file(&mut self, file: File) {
        self.cut_files.push(file);
    }

    pub fn cluster_file(&self) -> &File {
        self.old_file(0)
    }

    pub fn old_file(&self, age: usize) -> &File {
        &self.versions[self.versions.len().saturating_sub(age + 1)]
    }

    pub fn is_promised(&self, statement: &str) -> bool {
        self.now.promised.contains(statement)
    }

    pub fn promised_in_cluster(&self) -> &BTreeSet<String> {
        &self.now.in_cluster
    }

    /// False if every file that a server has ever had gives the name to another machine.
    pub fn may_have_been_admitted(&self, identity: &str, name: &str) -> bool {
        let admits = |file: &File| file.enrolment_of(name).is_none_or(|line| line.identity == identity);
        self.versions.iter().chain(&self.cut_files).any(admits)
    }
}
