//! Checks the file from which systemd has taken the client's variables.
//!
//! It comes before the flags are parsed, because a line that systemd has dropped would only show as a missing flag, or
//! not at all: a node without its `KUBEAPI_CA` would follow any cluster.

use std::env;

use anyhow::{Context, Result, ensure};

use crate::base::env_file;

const PATH: &str = "/etc/node-authorizer/client.env";

/// Does nothing unless this is the client, and systemd has started it or it is a dry run.
pub fn check_if_in_use() -> Result<()> {
    let words: Vec<_> = env::args_os().skip(1).collect();
    let command = words.iter().find(|word| !word.as_encoded_bytes().starts_with(b"-"));
    let is_client = command.is_some_and(|command| command == "client");
    let is_under_systemd = env::var_os("INVOCATION_ID").is_some();
    let is_dry_run = words.iter().any(|word| word == "--dry-run" || word == "--dry-run=true");
    if !is_client || !(is_under_systemd || is_dry_run) {
        return Ok(());
    }
    // A client that is set up in another way has no such file.
    let Ok(bytes) = std::fs::read(PATH) else { return Ok(()) };
    check(&String::from_utf8_lossy(&bytes)).context(PATH)
}

fn check(text: &str) -> Result<()> {
    let Some(rest) = text.strip_prefix('\u{feff}') else { return env_file::check(text) };
    ensure!(
        rest.starts_with(['#', '\r', '\n']),
        "line 1: systemd ignores a setting that follows a byte-order mark; save the file as UTF-8 without one"
    );
    env_file::check(rest)
}
