//! The tests that need a GPU, which are ignored by default and have `cuda` in their names.

use std::fmt::Write;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{cargo, dist};

/// One at a time, since tests of memory budgets need the card to themselves.
const SELECTION: [&str; 3] = ["--ignored", "--test-threads=1", "cuda"];

pub fn run(sh: &Shell) -> Result<()> {
    Ok(cmd!(sh, "cargo test --workspace --tests --no-fail-fast -- {SELECTION...}").run()?)
}

/// Packs the test programs, the binary, the fixtures and a script that runs them as cargo would.
pub fn pack(sh: &Shell) -> Result<()> {
    // The GPU is elsewhere, so the local one says nothing about the target.
    sh.set_var("STRATA_CUDA_ARCHS", sh.var("STRATA_CUDA_ARCHS").unwrap_or_else(|_| "all".to_owned()));
    let programs = cargo::build(sh, &["test", "--workspace", "--tests", "--no-run"])?;
    let folder = dist::empty_folder(sh, "strata-gpu-tests")?;
    let add = |program: &std::path::Path| -> Result<String> {
        let name = program.file_name().context("a program has no name")?.to_string_lossy().into_owned();
        let copy = folder.join(&name);
        cmd!(sh, "strip -o {copy} {program}").quiet().run()?;
        Ok(name)
    };
    add(&cargo::find_strata(&programs)?)?;

    let mut script = String::from("#!/bin/sh\ncd \"$(dirname \"$0\")\" || exit\n");
    script += "export CARGO_BIN_EXE_strata=\"$PWD/strata\"\nstatus=0\n";
    for program in programs.iter().filter(|program| program.is_test) {
        let path = &program.path;
        if cmd!(sh, "{path} --list {SELECTION...}").read()?.contains(": test") {
            let home = program.folder.strip_prefix(sh.current_dir())?;
            sh.create_dir(folder.join(home))?;
            let (home, name, selection) = (home.display(), add(path)?, SELECTION.join(" "));
            writeln!(script, "(cd {home} && CARGO_MANIFEST_DIR=$PWD ../{name} {selection} \"$@\") || status=1")?;
        }
    }
    sh.write_file(folder.join("run.sh"), script + "exit $status\n")?;
    sh.create_dir(folder.join("tests"))?;
    cmd!(sh, "cp -r tests/fixtures {folder}/tests").run()?;
    dist::archive(sh, &folder)?;
    println!("Unpack it on the GPU's machine and run: sh strata-gpu-tests/run.sh");
    Ok(())
}
