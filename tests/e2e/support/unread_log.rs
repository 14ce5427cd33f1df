//! A standard error that nobody reads, as when the journal is stuck.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;

use super::{Lab, Run, Server, eventually, tool};

pub struct UnreadLog {
    path: String,
    pipe: File,
    text: String,
}

impl UnreadLog {
    pub fn new(lab: &Lab) -> Self {
        let path = lab.file(&super::unique("log"));
        tool("mkfifo", &[&path]).finish().succeeds();
        let pipe = File::options().read(true).write(true).custom_flags(nix::libc::O_NONBLOCK).open(&path).unwrap();
        Self { path, pipe, text: String::new() }
    }

    /// The same command, with this as its standard error.
    pub fn attach(&self, command: &mut Command) -> Command {
        command.under(&["sh", "-c", r#"exec "$@" 2>"$0""#, &self.path])
    }

    /// Starts a server, and stops reading its log once it is ready.
    pub fn server(&mut self, command: &mut Command) -> Server {
        let process = self.attach(command).start();
        let line = self.read_until("listening on");
        let address = line.split_once("listening on ").unwrap().1.split(' ').next().unwrap();
        self.read_until("] ready");
        self.fill();
        Server::at(address.rsplit(':').next().unwrap().parse().unwrap(), process)
    }

    /// Fills the pipe, so that the very next write to it blocks.
    pub fn fill(&mut self) {
        while self.pipe.write(b"\n").is_ok() {}
    }

    /// Reads on until a whole line has `part`, and returns that line.
    #[track_caller]
    pub fn read_until(&mut self, part: &str) -> String {
        eventually(&format!("the log has {part:?}"), || {
            self.text().split_inclusive('\n').find(|line| line.contains(part) && line.ends_with('\n')).map(String::from)
        })
    }

    /// Empties the pipe, and returns all that has been read from it.
    pub fn text(&mut self) -> &str {
        let _would_block = self.pipe.read_to_string(&mut self.text);
        &self.text
    }
}
