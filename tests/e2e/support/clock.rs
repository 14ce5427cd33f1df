//! A wall clock that a test can set for one process, by libfaketime.

use std::process::Command;

use super::{Lab, Run, program, tool};

pub struct Clock<'a> {
    lab: &'a Lab,
    library: String,
}

impl<'a> Clock<'a> {
    /// `time` is as libfaketime takes it: `@1970-01-02 00:00:00`, `+20d` or `+0`.
    pub fn new(lab: &'a Lab, time: &str) -> Result<Self, String> {
        let library =
            tool(program("faketime")?, &["-m", "-f", "+0", "printenv", "LD_PRELOAD"]).finish().succeeds().stdout;
        let clock = Self { lab, library: library.trim().to_owned() };
        clock.set(time);
        Ok(clock)
    }

    pub fn set(&self, time: &str) {
        self.lab.write("clock", time);
    }

    /// A static binary loads no library, so this runs cargo's dynamic build of the same code.
    pub fn drive(&self, command: &Command) -> Command {
        let mut driven = command.with_program(env!("CARGO_BIN_EXE_node-authorizer"));
        driven.env("LD_PRELOAD", &self.library).env("FAKETIME_TIMESTAMP_FILE", self.lab.file("clock"));
        driven.env("FAKETIME_NO_CACHE", "1").env("FAKETIME_DONT_FAKE_MONOTONIC", "1").env("NO_FAKE_STAT", "1");
        driven
    }
}
