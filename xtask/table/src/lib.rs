//! What `strata-table` and `strata-figures` share: a running `strata`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

/// A `strata` that is killed when this is dropped.
pub struct Process {
    /// Its output is piped.
    pub child: Child,
}

impl Process {
    /// Starts it and waits for a message that begins with `prefix`. Returns the rest of that line.
    pub fn start(command: &mut Command, prefix: &str) -> Result<(Self, String)> {
        command.env_remove("STRATA_API_KEY").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = Self { child: command.spawn().with_context(|| format!("cannot run {command:?}"))? };
        let mut messages = BufReader::new(process.child.stderr.as_mut().context("no pipe")?).lines();
        let mut last = String::new();
        while !last.starts_with(prefix) {
            last = messages.next().with_context(|| format!("`strata` ended with: {last}"))??;
        }
        Ok((process, last.split_off(prefix.len())))
    }

    /// Starts a `strata serve` on a free port, and returns its URL.
    pub fn serve(command: &mut Command) -> Result<(Self, String)> {
        let (process, line) = Self::start(command.args(["--port", "0"]), "Serving on ")?;
        Ok((process, line.split(' ').take(1).collect()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
