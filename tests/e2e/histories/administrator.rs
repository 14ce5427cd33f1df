//! Running `ban`, `unban` and `install`, and telling the model what each has asked for and answered.

use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::file::{File, RACK_LABEL, ban_line, enrolment_line};
use super::model::{Order, OrderKind, Outcome};
use super::steps::{By, Command, Edit, Name};
use super::world::World;
use super::{Journal, checks};
use crate::support::*;

/// One administrator's copy of the folder.
pub struct Folder(pub String);

impl Folder {
    pub fn file(&self) -> File {
        File(fs::read_to_string(format!("{}/machines", self.0)).unwrap())
    }

    pub fn write(&self, file: &File) {
        fs::write(format!("{}/machines", self.0), &file.0).unwrap();
    }

    pub fn become_copy_of(&self, original: &Self) {
        let _ = fs::remove_dir_all(&self.0);
        tool("cp", &["-a", &original.0, &self.0]).finish().succeeds();
    }

    fn last_commit(&self) -> Self {
        Self(format!("{}.committed", self.0))
    }
}

struct Running {
    command: Command,
    order: Option<Order>,
    process: Background,
}

impl World {
    /// All at the same time.
    pub fn run(&mut self, commands: &[Command], interrupt_after: Option<Duration>, journal: &mut Journal) {
        let file_before = self.model.cluster_file().clone();
        let prepared: Vec<_> = commands.iter().map(|command| (*command, self.prepare(*command))).collect();
        let start = |(command, (order, mut process)): (Command, (_, std::process::Command))| Running {
            command,
            order,
            process: process.start(),
        };
        let mut outcomes = Vec::new();
        for mut running in prepared.into_iter().map(start).collect::<Vec<_>>() {
            if let Some(delay) = interrupt_after {
                std::thread::sleep(delay);
                running.process.signal(Signal::SIGKILL);
            }
            let outcome = self.conclude(&mut running, journal);
            if interrupt_after.is_none() {
                checks::gets_its_way(self, running.command, outcome, &file_before);
            }
            outcomes.push(outcome);
        }
        // Only now, because one command may have taken into its folder what the other has changed.
        for (command, outcome) in commands.iter().zip(&outcomes) {
            if let Command::Install { folder, .. } = command {
                self.commit_or_revert(&self.folders[*folder], *outcome);
            }
        }
        if outcomes.iter().all(|outcome| *outcome == Outcome::Refused) {
            assert_eq!(self.read_cluster_file(), Some(file_before), "a command that exited with 2 changed the file");
        }
    }

    /// The name, and every machine that has had it.
    pub fn all_ban_lines(&self, name: Name) -> Vec<String> {
        let identities = self.machines.iter().filter(|it| it.name == name).map(|it| it.identity.as_str());
        identities.chain([name]).map(ban_line).collect()
    }

    fn target(&self, name: Name, by: By) -> &str {
        if by == By::Name { name } else { &self.machine(name).identity }
    }

    fn prepare(&self, command: Command) -> (Option<Order>, std::process::Command) {
        // With a server that cannot take the file, the command would only wait for as long as it is told to.
        let timeout = if self.servers_are_healthy() { "--timeout=90s" } else { "--timeout=1s" };
        let (order, arguments) = match command {
            Command::Ban(name, by) => {
                (Some(self.order_to_ban(name, self.target(name, by))), vec!["ban", self.target(name, by)])
            }
            Command::Unban(name, by) => (Some(self.order_to_lift(name)), vec!["unban", timeout, self.target(name, by)]),
            Command::Install { folder, edit } => {
                let folder = &self.folders[folder];
                folder.last_commit().become_copy_of(folder);
                let order = edit.and_then(|(name, edit)| self.edit(folder, name, edit));
                (order, vec!["install", timeout, "--dir", &folder.0])
            }
        };
        if let Some(order) = &order {
            self.watch.expect(order.name, self.model.standing_during(order).writes());
        }
        (order, self.command(&arguments))
    }

    fn order_to_ban(&self, name: Name, target: &str) -> Order {
        Order { name, kind: OrderKind::Ban, adds: Some(ban_line(target)), removes: Vec::new() }
    }

    fn order_to_lift(&self, name: Name) -> Order {
        Order { name, kind: OrderKind::Lift, adds: None, removes: self.all_ban_lines(name) }
    }

    /// `None` if the file says so already. Such a run asks for nothing, and may take the cluster's file instead.
    fn edit(&self, folder: &Folder, name: Name, edit: Edit) -> Option<Order> {
        let before = folder.file();
        let order = match edit {
            Edit::Enrol { rack } => Order {
                name,
                kind: OrderKind::Enrol,
                adds: Some(enrolment_line(&self.machine(name).identity, name, rack)),
                removes: before.enrolment_line_of(name).map(str::to_owned).into_iter().collect(),
            },
            Edit::AddBan(By::Name) => self.order_to_ban(name, name),
            Edit::AddBan(By::Identity) => self.order_to_ban(name, &before.enrolment_of(name)?.identity),
            Edit::RemoveBans => self.order_to_lift(name),
        };
        let after = order.removes.iter().fold(before.clone(), |file, line| file.without(line));
        let after = order.adds.iter().fold(after, |file, line| file.with(line));
        folder.write(&after);
        (after != before).then_some(order)
    }

    fn conclude(&mut self, running: &mut Running, journal: &mut Journal) -> Outcome {
        let Finished { code, stderr: said, .. } = running.process.wait();
        let news: Vec<_> =
            said.lines().filter(|line| !line.starts_with("ok: ") && !line.starts_with("kept ")).collect();
        journal.note(&format!("exit status {code:?}\n{}", news.join("\n")));
        let outcome = match code {
            Some(0) => Outcome::Done,
            Some(2) => Outcome::Refused,
            Some(1) | None => Outcome::Unknown,
            Some(other) => panic!("{other} is none of the documented exit statuses"),
        };
        if let Some(order) = &running.order {
            self.model.note(order, outcome);
            self.watch.expect(order.name, self.model.standing(order.name).writes());
        }
        if let (Command::Unban(name, By::Name), Outcome::Done) = (running.command, outcome) {
            checks::can_write_again(self, name);
        }
        outcome
    }

    /// After a failure the administrator gives the edit up, as by `git checkout`.
    fn commit_or_revert(&self, folder: &Folder, outcome: Outcome) {
        match outcome {
            Outcome::Done => checks::the_folder_has_lost_nothing(self, &folder.last_commit().file(), &folder.file()),
            _ => folder.become_copy_of(&folder.last_commit()),
        }
    }

    /// The folder is made from the cluster, because those of the history may be old. Returns the new file.
    pub fn relabel_all_from_a_new_folder(&self) -> File {
        let folder = Folder(self.lab.file("new-folder"));
        let install = || self.command(&["install", "--timeout=90s", "--dir", &folder.0]).finish().succeeds();
        install();
        assert_eq!(&folder.file(), self.model.cluster_file());
        folder.write(&File(folder.file().0.replace(&format!("{RACK_LABEL}="), &format!("{RACK_LABEL}=new-"))));
        install();
        folder.file()
    }

    /// Lifts whatever is left of the bans of a name, as an administrator would after reading the file.
    pub fn unban_fully(&mut self, name: Name, journal: &mut Journal) {
        let order = self.order_to_lift(name);
        let present = order.removes.iter().filter(|line| self.model.cluster_file().has(line));
        let mut unban = self.command(&["unban", name]);
        unban.args(present.map(|line| line.trim_start_matches("ban ")).filter(|target| *target != name));
        let mut running =
            Running { command: Command::Unban(name, By::Name), order: Some(order), process: unban.start() };
        assert_eq!(self.conclude(&mut running, journal), Outcome::Done, "unban {name} failed with no fault");
    }
}
