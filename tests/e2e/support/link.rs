//! A link with delay, loss and a rate, from `tests/lab/link`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::Mutex;

use serde::Deserialize;

use super::{isolated_root, program, project, tool};

/// It goes down when it is dropped.
pub struct Link {
    process: Child,
    output: Mutex<BufReader<ChildStdout>>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Traffic {
    /// Of whole IP packets, in both directions.
    pub bytes: u64,
    pub connections: u32,
    /// How often the far end has waited for an answer. It is exact if the link has some delay and no loss.
    pub round_trips: u32,
}

impl Link {
    /// `flags` are those of `tests/lab/link`, such as `--round-trip=1.2`.
    pub fn up(flags: &[&str]) -> Result<Self, String> {
        isolated_root().and(program("python3")).and(program("ip"))?;
        std::fs::metadata("/dev/net/tun").map_err(|_| "needs /dev/net/tun")?;
        let mut command = tool(project("tests/lab/link"), flags);
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let link = Self { output: BufReader::new(process.stdout.take().unwrap()).into(), process };
        assert_eq!(link.read_line(), "up\n");
        Ok(link)
    }

    /// The process that is in the far end's network namespace.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// What has crossed since the last call.
    pub fn traffic(&self) -> Traffic {
        self.process.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
        serde_json::from_str(&self.read_line()).unwrap()
    }

    fn read_line(&self) -> String {
        let mut line = String::new();
        self.output.lock().unwrap().read_line(&mut line).unwrap();
        line
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.process.wait();
    }
}
