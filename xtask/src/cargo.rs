//! Builds with cargo, and learns from it where the programs are.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

/// An executable that cargo built.
pub struct Program {
    pub path: PathBuf,
    /// The folder of its crate, which tests run in.
    pub folder: PathBuf,
    pub is_test: bool,
}

pub fn build(sh: &Shell, arguments: &[&str]) -> Result<Vec<Program>> {
    let messages = cmd!(sh, "cargo {arguments...} --message-format json-render-diagnostics").read()?;
    let program = |line: &str| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some(Program {
            path: message["executable"].as_str()?.into(),
            folder: PathBuf::from(message["manifest_path"].as_str()?).parent()?.to_owned(),
            is_test: message["profile"]["test"].as_bool()?,
        })
    };
    Ok(messages.lines().filter_map(program).collect())
}

/// The `strata` binary among `programs`.
pub fn find_strata(programs: &[Program]) -> Result<PathBuf> {
    let is_strata = |program: &&Program| program.path.file_stem().is_some_and(|name| name == "strata");
    Ok(programs.iter().find(is_strata).context("cargo built no `strata`")?.path.clone())
}

/// Builds the `strata` binary.
pub fn strata(sh: &Shell, profile: &str) -> Result<PathBuf> {
    find_strata(&build(sh, &["build", "--package", "strata-cli", "--profile", profile])?)
}
