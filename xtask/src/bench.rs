//! The benchmarks, and the synthetic model that they run on by default.

use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

pub fn twin(sh: &Shell, arguments: &[impl AsRef<OsStr>]) -> Result<()> {
    Ok(cmd!(sh, "cargo run --package strata-twin -- {arguments...}").quiet().run()?)
}

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the models; best a RAM disk
    scratch: PathBuf,
    /// Passed on to the table
    #[arg(last = true)]
    arguments: Vec<String>,
}

pub fn run(here: &Shell, root: &Shell, Args { scratch, arguments }: &Args) -> Result<()> {
    let strata = crate::cargo::strata(root, "dev")?;
    Ok(cmd!(here, "cargo run --package strata-table -- {strata} {scratch} {arguments...}").run()?)
}
