//! The benchmarks, and the synthetic model that they run on by default.

use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

pub fn twin(sh: &Shell, arguments: &[impl AsRef<OsStr>]) -> Result<()> {
    Ok(cmd!(sh, "cargo run --package strata-twin -- {arguments...}").quiet().run()?)
}

pub fn run(here: &Shell, root: &Shell, model: Option<PathBuf>, arguments: &[String]) -> Result<()> {
    let default = root.current_dir().join("target/twin");
    if model.is_none() && !default.exists() {
        let partial = default.with_extension("partial");
        twin(root, &[&partial])?;
        std::fs::rename(partial, &default)?;
    }
    let model = model.unwrap_or(default);
    cmd!(root, "cargo bench --workspace --bench *").run()?;
    Ok(cmd!(here, "cargo run --release --package strata-cli -- bench --model {model} {arguments...}").run()?)
}
