//! The tests that `cargo test` ignores, sorted by the command that runs them.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::cargo::Program;
use crate::real_files::TEMPLATES;

/// In the name of a test that `cargo xtask gpu-tests` runs.
pub const GPU: &str = "cuda";
/// In the name of one that `cargo xtask ci` runs, after a download.
pub const DOWNLOADS: &str = "smollm2";
/// In the name of one that `cargo xtask ci` runs where `STRATA_REFERENCE_DIR` names others' files.
pub const REFERENCE: &str = "reference";
/// In the name of one that `cargo xtask soak` runs.
pub const SOAK: &str = "soak";
/// In the name of one that `cargo xtask listings` runs.
const LISTINGS: &str = "real_listings";

const ALL: [&str; 6] = [GPU, DOWNLOADS, REFERENCE, SOAK, LISTINGS, TEMPLATES];

/// The names of a test program's ignored tests.
pub fn ignored(sh: &Shell, program: &Program) -> Result<Vec<String>> {
    let path = &program.path;
    let listing = cmd!(sh, "{path} --list --ignored").read()?;
    Ok(listing.lines().filter_map(|line| Some(line.strip_suffix(": test")?.to_owned())).collect())
}

/// Fails if any of the programs has an ignored test that no command runs.
pub fn check(sh: &Shell, programs: &[Program]) -> Result<()> {
    let mut tests = programs.iter().filter(|program| program.is_test);
    tests.try_for_each(|program| check_names(&ignored(sh, program)?))
}

fn check_names(names: &[String]) -> Result<()> {
    let missed: Vec<_> = names.iter().filter(|name| !ALL.iter().any(|word| name.contains(word))).collect();
    ensure!(missed.is_empty(), "no command runs the ignored tests {missed:?}. Put one of {ALL:?} in each name");
    Ok(())
}

pub fn soak(sh: &Shell) -> Result<()> {
    Ok(cmd!(sh, "cargo test --workspace --tests -- --ignored --nocapture --test-threads=1 {SOAK}").run()?)
}

pub fn listings(sh: &Shell, llama_cpp: &Path) -> Result<()> {
    let test = cmd!(sh, "cargo test --workspace --tests -- --ignored --nocapture {LISTINGS}");
    Ok(test.env("LLAMA_CPP_DIR", std::path::absolute(llama_cpp)?).run()?)
}

#[test]
fn an_ignored_test_that_no_command_runs_is_named() {
    let names = ["ops::cuda::sums", "smollm2::picks", "twin::every_cut"].map(String::from);
    assert!(check_names(&names[..2]).is_ok());
    assert!(check_names(&names).unwrap_err().to_string().contains(r#"["twin::every_cut"]"#));
}
