//! The tests that need a GPU, which are ignored by default and have `cuda` in their names.
//!
//! They run from one script, whether here or from an archive on a machine without cargo.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::real_files::{self, SMOLLM2_CUT};
use crate::{cargo, dist, setup, suites};

const NAME: &str = "strata-gpu-tests";
/// The oldest supported cards, and the commonest. They have code of their own, which a newer card can run from PTX.
const OLDER_CARDS: [u32; 2] = [75, 86];
/// Whole models take hours under the sanitizer, so it checks only this crate's tests, which launch every kernel.
const SANITIZED_CRATE: &str = "strata-kernels";

#[derive(clap::Args)]
pub struct Args {
    /// Pack them with the binary into dist/, for a machine without cargo
    #[arg(long)]
    pack: bool,
    /// Also test the code for these older cards, from PTX. With no value, only the card's own is tested
    /// [default: those of 75 and 86 that are older than the local card]
    #[arg(long, value_name = "SM", num_args = 0.., value_delimiter = ',')]
    ptx: Option<Vec<u32>>,
    /// Run the kernels' own tests under these tools of compute-sanitizer, which is fetched with pip
    #[arg(long, value_name = "TOOL", num_args = 0.., value_delimiter = ',',
        value_parser = ["memcheck", "racecheck", "synccheck", "initcheck"],
        default_missing_values = ["memcheck", "racecheck", "synccheck"])]
    sanitize: Vec<String>,
    /// Passed on to each test program, such as `--skip NAME`
    #[arg(last = true, conflicts_with = "pack")]
    arguments: Vec<String>,
}

pub fn run(sh: &Shell, Args { pack, ptx, sanitize, arguments }: Args) -> Result<()> {
    let folder = dist::empty_folder(sh, NAME)?;
    let mut script = String::from("#!/bin/sh\ncd \"$(dirname \"$0\")\" || exit\ntop=$PWD\nstatus=0\n");
    writeln!(script, "export STRATA_SMOLLM2_CUT=\"$top/../{SMOLLM2_CUT}\"")?;
    let mut prefixes = vec![String::new()];
    if !sanitize.is_empty() {
        let sanitizer = setup::sanitizer(sh)?;
        cmd!(sh, "cp -r {sanitizer} {folder}/sanitizer").run()?;
        let prefix = |tool| format!("\"$top/sanitizer/bin/compute-sanitizer\" --error-exitcode 1 --tool {tool} ");
        prefixes = sanitize.iter().map(prefix).collect();
    }
    // An archive's GPU is elsewhere, so the local one says nothing about it.
    let own = sh.var("STRATA_CUDA_ARCHS").ok().or(pack.then(|| "all".to_owned()));
    if sanitize.is_empty() {
        let _code = own.as_ref().map(|code| sh.push_env("STRATA_CUDA_ARCHS", code));
        real_files::cut_smollm2(sh, Path::new("dist"))?;
    }
    let older = ptx.unwrap_or_else(|| if pack { Vec::new() } else { older_than_local_card(sh) });
    for older in [None].into_iter().chain(older.into_iter().map(Some)) {
        let build = older.map_or("own".to_owned(), |architecture| format!("{architecture}-ptx"));
        let _code = older.map(|_| &build).or(own.as_ref()).map(|code| sh.push_env("STRATA_CUDA_ARCHS", code));
        // A folder for each, so that the next run compiles no kernel again.
        let _target = older.map(|_| sh.push_env("CARGO_TARGET_DIR", format!("target/{build}")));
        writeln!(script, "echo 'Testing the code for: {build}'\nexport CARGO_BIN_EXE_strata=\"$top/{build}/strata\"")?;
        for (package, name) in add_programs(sh, &folder, &build)? {
            // One at a time, since tests of memory budgets need the card to themselves.
            let test = format!("\"$top/{build}/{name}\" --ignored --test-threads=1 {} \"$@\"", suites::GPU);
            for prefix in prefixes.iter().filter(|_| sanitize.is_empty() || package == SANITIZED_CRATE) {
                writeln!(script, "(cd {package} && CARGO_MANIFEST_DIR=$PWD {prefix}{test}) || status=1")?;
            }
        }
    }
    sh.write_file(folder.join("run.sh"), script + "exit $status\n")?;
    sh.create_dir(folder.join("tests"))?;
    cmd!(sh, "cp -r tests/fixtures {folder}/tests").run()?;
    if pack {
        dist::archive(sh, &folder)?;
        println!("Unpack it on the GPU's machine, beside a copy of dist/{SMOLLM2_CUT}, and run: sh {NAME}/run.sh");
        return Ok(());
    }
    Ok(cmd!(sh, "sh {folder}/run.sh {arguments...}").run()?)
}

/// Builds the binary and the test programs into `folder/build`. Gives the crate and the name of each with GPU tests.
fn add_programs(sh: &Shell, folder: &Path, build: &str) -> Result<Vec<(String, String)>> {
    let programs = cargo::build(sh, &["test", "--workspace", "--tests", "--no-run"])?;
    let target = sh.create_dir(folder.join(build))?;
    let add = |program: &Path| -> Result<String> {
        let name = program.file_name().context("a program has no name")?.to_string_lossy().into_owned();
        cmd!(sh, "strip -o {target}/{name} {program}").quiet().run()?;
        Ok(name)
    };
    add(&cargo::find_strata(&programs)?)?;
    let mut added = Vec::new();
    for program in programs.iter().filter(|program| program.is_test) {
        if suites::ignored(sh, program)?.iter().any(|name| name.contains(suites::GPU)) {
            let package = program.folder.strip_prefix(sh.current_dir())?;
            sh.create_dir(folder.join(package))?;
            added.push((package.display().to_string(), add(&program.path)?));
        }
    }
    Ok(added)
}

fn older_than_local_card(sh: &Shell) -> Vec<u32> {
    let listed = cmd!(sh, "nvidia-smi --query-gpu=compute_cap --format=csv,noheader").read().unwrap_or_default();
    let oldest = listed.lines().filter_map(|line| line.trim().replace('.', "").parse().ok()).min().unwrap_or(0);
    OLDER_CARDS.into_iter().filter(|&architecture| architecture < oldest).collect()
}
