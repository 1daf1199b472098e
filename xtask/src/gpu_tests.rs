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
/// Cards whose code a newer one can run from PTX: the oldest, the commonest, and plain sm_90, which has sm_120's kernels.
const OTHER_CARDS: [u32; 3] = [75, 86, 90];
/// Their code runs as on a small PC: on fewer multiprocessors than any card has, and with the commonest instruction set.
const SMALL_PC: (u32, &str) = (16, "avx2");
const OLDEST_LOCAL_CARD: &str =
    "nvidia-smi --query-gpu=compute_cap --format=csv,noheader | tr -d . | sort -n | head -n 1";
/// Whole models take hours under the sanitizer, so it checks only this crate's tests, which launch every kernel.
const SANITIZED_CRATE: &str = "strata-kernels";

#[derive(clap::Args)]
pub struct Args {
    /// Pack them with the binary into dist/, for a machine without cargo
    #[arg(long)]
    pack: bool,
    /// Also test the code for these cards, from PTX; 90 has sm_120's kernels. With no value, only the card's own is
    /// tested [default: those of 75, 86 and 90 that the card can run]
    #[arg(long, value_name = "SM", num_args = 0.., value_delimiter = ',')]
    ptx: Option<Vec<u32>>,
    /// Hold the tests to this many multiprocessors [default: all for the card's own code, and 16 for the PTX]
    #[arg(long, value_name = "N")]
    multiprocessors: Option<u32>,
    /// Hold the CPU to this instruction set [default: its best for the card's own code, and avx2 for the PTX]
    #[arg(long, value_name = "NAME", value_parser = ["portable", "avx2", "avx-vnni", "avx512-vnni"])]
    instruction_set: Option<String>,
    /// Run the kernels' own tests under these tools of compute-sanitizer, which is fetched with pip
    #[arg(long, value_name = "TOOL", num_args = 0.., value_delimiter = ',',
        value_parser = ["memcheck", "racecheck", "synccheck", "initcheck"],
        default_missing_values = ["memcheck", "racecheck", "synccheck"])]
    sanitize: Vec<String>,
    /// Passed on to each test program, such as `--skip NAME`
    #[arg(last = true, conflicts_with = "pack")]
    arguments: Vec<String>,
}

pub fn run(sh: &Shell, Args { pack, ptx, multiprocessors, instruction_set, sanitize, arguments }: Args) -> Result<()> {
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
    let card = if pack { u32::MAX } else { cmd!(sh, "sh -c {OLDEST_LOCAL_CARD}").read()?.parse().unwrap_or(0) };
    let older = ptx.unwrap_or_else(|| OTHER_CARDS.into_iter().filter(|&other| other <= card).collect());
    writeln!(script, "card=$({OLDEST_LOCAL_CARD})")?;
    for older in [None].into_iter().chain(older.into_iter().map(Some)) {
        let build = older.map_or("own".to_owned(), |architecture| format!("{architecture}-ptx"));
        let _code = older.map(|_| &build).or(own.as_ref()).map(|code| sh.push_env("STRATA_CUDA_ARCHS", code));
        // A folder for each, so that the next run compiles no kernel again.
        let _target = older.map(|_| sh.push_env("CARGO_TARGET_DIR", format!("target/{build}")));
        let least = older.unwrap_or(0);
        writeln!(script, "if [ \"${{card:-{least}}}\" -lt {least} ]; then echo 'This card cannot run: {build}'; else")?;
        if let Some(count) = multiprocessors.or(older.map(|_| SMALL_PC.0)) {
            writeln!(script, "export STRATA_TEST_MULTIPROCESSORS={count}")?;
        }
        if let Some(name) = instruction_set.as_deref().or(older.map(|_| SMALL_PC.1)) {
            writeln!(script, "export STRATA_TEST_INSTRUCTION_SET={name}")?;
        }
        writeln!(script, "echo 'Testing the code for: {build}'\nexport CARGO_BIN_EXE_strata=\"$top/{build}/strata\"")?;
        for (package, name) in add_programs(sh, &folder, &build)? {
            // One at a time, since tests of memory budgets need the card to themselves.
            let test = format!("\"$top/{build}/{name}\" --ignored --test-threads=1 {} \"$@\"", suites::GPU);
            for prefix in prefixes.iter().filter(|_| sanitize.is_empty() || package == SANITIZED_CRATE) {
                writeln!(script, "(cd {package} && CARGO_MANIFEST_DIR=$PWD {prefix}{test}) || status=1")?;
            }
        }
        writeln!(script, "fi")?;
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
