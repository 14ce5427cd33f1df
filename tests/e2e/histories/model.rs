//! What should be true, given only what has been done and what the commands have answered. Nothing here does I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::file::File;
use super::steps::{FOLDERS, NAMES, Name};
use crate::support::Writes;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// It was never banned, or `unban` has removed all its lines. No server may shut it out, however old its file is.
    Free,
    /// A command that bans it has exited with 0, and no `unban` has run since.
    Banned,
    /// Nothing is promised, as after a command that has failed halfway.
    Unsure,
}

impl Standing {
    pub fn writes(self) -> Option<Writes> {
        match self {
            Self::Free => Some(Writes::Accepted),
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
    /// It bans nobody and lifts nothing.
    Edit,
    Ban,
    /// A `ban` line in a folder. One for an identity may reach no name, so only the resulting file tells.
    BanLine,
    Unban,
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
    /// The promised statements that the cluster's file must have now.
    in_cluster: BTreeSet<String>,
}

#[derive(Clone)]
pub struct FolderModel {
    /// The promised statements that the folder had after its last run.
    pub must_keep: BTreeSet<String>,
    /// The cluster may have lost lines since then, which the folder's next run puts back.
    pub may_be_ahead: bool,
}

pub struct Model {
    now: State,
    at_snapshot: State,
    /// Statements that a command has stored with exit status 0, and that nobody has asked to remove since.
    promised: BTreeSet<String>,
    pub folders: [FolderModel; FOLDERS],
    /// The cluster's file, each time that it has changed.
    versions: Vec<File>,
}

impl Model {
    pub fn new(first_file: &File) -> Self {
        let promised: BTreeSet<_> = first_file.statements().map(str::to_owned).collect();
        let now = State { standings: NAMES.map(|name| (name, Standing::Free)).into(), in_cluster: promised.clone() };
        let folders = std::array::from_fn(|_| FolderModel { must_keep: promised.clone(), may_be_ahead: false });
        Self { at_snapshot: now.clone(), now, promised, folders, versions: vec![first_file.clone()] }
    }

    pub fn standing(&self, name: &str) -> Standing {
        self.now.standings[name]
    }

    pub fn set_standing(&mut self, name: Name, standing: Standing) {
        self.now.standings.insert(name, standing);
    }

    /// While the command for this order runs, and after it has failed halfway.
    pub fn standing_during(&self, order: &Order) -> Standing {
        match (order.kind, self.standing(order.name)) {
            (OrderKind::Ban | OrderKind::BanLine, Standing::Free) => Standing::Unsure,
            (OrderKind::Unban, Standing::Banned) => Standing::Unsure,
            (_, unchanged) => unchanged,
        }
    }

    pub fn note(&mut self, order: &Order, outcome: Outcome) {
        if outcome == Outcome::Refused {
            return;
        }
        let is_banned = outcome == Outcome::Done && order.kind == OrderKind::Ban;
        self.set_standing(order.name, if is_banned { Standing::Banned } else { self.standing_during(order) });
        for statements in [&mut self.promised, &mut self.now.in_cluster] {
            statements.retain(|statement| !order.removes.contains(statement));
            statements.extend(order.adds.clone().filter(|_| outcome == Outcome::Done));
        }
        for folder in &mut self.folders {
            folder.must_keep.retain(|statement| !order.removes.contains(statement));
        }
    }

    /// After an `install` that has exited with 0, the cluster has all that the folder has.
    pub fn note_install(&mut self, folder: usize, file: &File) {
        let must_keep: BTreeSet<_> = self.promised.iter().filter(|statement| file.has(statement)).cloned().collect();
        self.now.in_cluster.extend(must_keep.clone());
        self.folders[folder] = FolderModel { must_keep, may_be_ahead: false };
    }

    /// The shut-outs stay.
    pub fn note_lines_edited_out(&mut self, lines: &[String]) {
        self.now.in_cluster.retain(|statement| !lines.contains(statement));
        self.note_that_folders_may_be_ahead();
    }

    pub fn note_snapshot(&mut self) {
        self.at_snapshot = self.now.clone();
    }

    pub fn standing_at_snapshot(&self, name: &str) -> Standing {
        self.at_snapshot.standings[name]
    }

    /// Bans go back with the rest. No server brings a newer one back, but `install` does.
    pub fn note_restore(&mut self) {
        self.now.standings = self.at_snapshot.standings.clone();
        self.now.in_cluster = &self.promised & &self.at_snapshot.in_cluster;
        self.note_that_folders_may_be_ahead();
    }

    fn note_that_folders_may_be_ahead(&mut self) {
        for folder in &mut self.folders {
            folder.may_be_ahead = true;
        }
    }

    pub fn note_cluster_file(&mut self, file: File) {
        if self.cluster_file() != &file {
            self.versions.push(file);
        }
    }

    pub fn cluster_file(&self) -> &File {
        self.versions.last().unwrap()
    }

    pub fn promised_in_cluster(&self) -> &BTreeSet<String> {
        &self.now.in_cluster
    }

    /// False if every file that the cluster has ever had keeps the machine from that name.
    pub fn may_have_been_admitted(&self, identity: &str, name: &str) -> bool {
        self.versions.iter().any(|file| file.admits(identity, name))
    }
}
