//! Running `ban`, `unban`, `enrol` and `install`, and telling the model what each has asked for and answered.

use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::file::{File, RACK_LABEL, ban_line, enrolment_line};
use super::model::{Order, OrderKind, Outcome, Standing};
use super::steps::{By, Command, Edit, NAMES, Name};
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

    pub fn last_commit(&self) -> Self {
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
        let may_come_back = self.bans_that_may_come_back(commands);
        for &name in &may_come_back {
            if self.model.standing(name) == Standing::Free {
                self.model.set_standing(name, Standing::Unsure);
                self.watch.expect(name, None);
            }
        }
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
            // An `unban` beside a run that puts the same ban back has no right outcome.
            let is_contested = matches!(running.command, Command::Unban(name, _) if may_come_back.contains(&name));
            if interrupt_after.is_none() && !is_contested {
                checks::gets_its_way(self, running.command, outcome, &file_before);
            }
            if let (Command::Unban(name, by), Outcome::Done, false) = (running.command, outcome, is_contested) {
                self.note_unban(name, by);
            }
            outcomes.push(outcome);
        }
        // Only now, because one command may have taken into its folder what the other has changed.
        for (command, outcome) in commands.iter().zip(&outcomes) {
            if let Command::Install { folder, .. } = command {
                self.commit_or_revert(*folder, *outcome);
            }
        }
        if outcomes.iter().all(|outcome| *outcome == Outcome::Refused) {
            assert_eq!(self.read_cluster_file(), Some(file_before), "a command that exited with 2 changed the file");
        }
    }

    /// The names with a `ban` line in a folder that is about to put back what the cluster has lost.
    fn bans_that_may_come_back(&self, commands: &[Command]) -> Vec<Name> {
        let mut names = Vec::new();
        for command in commands {
            if let Command::Install { folder, .. } = *command
                && self.model.folders[folder].may_be_ahead
            {
                let file = self.folders[folder].file();
                names.extend(NAMES.into_iter().filter(|name| self.has_ban_line(&file, name)));
            }
        }
        names
    }

    fn has_ban_line(&self, file: &File, name: Name) -> bool {
        self.all_ban_lines(name).iter().any(|line| file.has(line))
    }

    /// After an `unban` that has exited with 0. The line of an earlier machine with that name may be left.
    fn note_unban(&mut self, name: Name, by: By) {
        if by == By::Identity {
            return;
        }
        checks::can_write_again(self, name);
        if !self.has_ban_line(&self.read_cluster_file().unwrap(), name) {
            self.model.set_standing(name, Standing::Free);
            self.watch.expect(name, Some(Writes::Accepted));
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
        // With a server that is down, `install` would only wait for as long as it is told to.
        let timeout = if self.servers_are_healthy() { "--timeout=90s" } else { "--timeout=0s" };
        let label;
        let (order, arguments) = match command {
            Command::Ban(name, by) => {
                (Some(self.order_to_ban(name, self.target(name, by))), vec!["ban", self.target(name, by)])
            }
            Command::Unban(name, by) => (Some(self.order_to_lift(name)), vec!["unban", self.target(name, by)]),
            Command::Enrol { name, rack } => {
                label = format!("{RACK_LABEL}={rack}");
                let order = self.order_to_enrol(name, rack, self.model.cluster_file());
                (Some(order), vec!["enrol", "--replace", name, &self.machine(name).identity, &label])
            }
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

    fn order_to_enrol(&self, name: Name, rack: u32, file: &File) -> Order {
        Order {
            name,
            kind: OrderKind::Edit,
            adds: Some(enrolment_line(&self.machine(name).identity, name, rack)),
            removes: file.enrolment_line_of(name).map(str::to_owned).into_iter().collect(),
        }
    }

    fn order_to_ban(&self, name: Name, target: &str) -> Order {
        Order { name, kind: OrderKind::Ban, adds: Some(ban_line(target)), removes: Vec::new() }
    }

    fn order_to_lift(&self, name: Name) -> Order {
        Order { name, kind: OrderKind::Unban, adds: None, removes: self.all_ban_lines(name) }
    }

    /// `None` if the file says so already. Such a run asks for nothing, and may take the cluster's file instead.
    fn edit(&self, folder: &Folder, name: Name, edit: Edit) -> Option<Order> {
        let before = folder.file();
        let ban_line_for = |target: &str| Order { kind: OrderKind::BanLine, ..self.order_to_ban(name, target) };
        let order = match edit {
            Edit::Enrol { rack } => self.order_to_enrol(name, rack, &before),
            Edit::AddBan(By::Name) => ban_line_for(name),
            Edit::AddBan(By::Identity) => ban_line_for(&before.enrolment_of(name)?.identity),
            Edit::RemoveBans => {
                let mut lines = self.all_ban_lines(name);
                folder.write(&lines.iter().fold(before, |file, line| file.without(line)));
                // Every line that the cluster still has must come back.
                lines.retain(|line| !self.model.cluster_file().has(line));
                return Some(Order { name, kind: OrderKind::Edit, adds: None, removes: lines });
            }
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
        outcome
    }

    /// After a failure the administrator gives the edit up, as by `git checkout`.
    fn commit_or_revert(&mut self, number: usize, outcome: Outcome) {
        let folder = &self.folders[number];
        if outcome != Outcome::Done {
            return folder.become_copy_of(&folder.last_commit());
        }
        checks::the_folder_has_lost_nothing(self, number);
        let (own, in_cluster) = (folder.file(), self.read_cluster_file().unwrap());
        self.model.note_install(number, &own);
        // Exit status 0 says that each ban in the folder holds, unless an `unban` beside it has taken the line out.
        for name in NAMES.into_iter().filter(|name| own.shuts_out(name) && in_cluster.shuts_out(name)) {
            self.model.set_standing(name, Standing::Banned);
        }
        self.expect_what_the_model_says();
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
        self.note_unban(name, By::Name);
    }
}
