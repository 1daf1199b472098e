//! Every check that needs no GPU, quickest first.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::suites::{self, DOWNLOADS, GPU, REFERENCE};
use crate::{cargo, codegen, real_files, setup, windows};

/// Formatters change their minds between releases, so these are pinned.
const FORMATTERS: [&str; 2] = ["clang-format==19.1.7", "ruff==0.17.8"];
const PYTHON_TOOLS: &str = "target/venv";
/// It lies outside the workspace.
const LOOM: &str = "--manifest-path=tests/loom/Cargo.toml";

pub fn run(sh: &Shell) -> Result<()> {
    check_formats(sh)?;
    codegen::run(sh, true)?;
    setup::run(sh)?;

    // Clippy and rustdoc each run the kernels' build script anew, so they get as little CUDA as they need.
    let clippy = cmd!(sh, "cargo clippy --locked --workspace --all-targets -- --deny warnings");
    clippy.env("STRATA_CUDA_ARCHS", "75-ptx").run()?;
    let rustdoc = cmd!(sh, "cargo doc --workspace --no-deps").env("RUSTDOCFLAGS", "--deny warnings");
    rustdoc.env("STRATA_CUDA_ARCHS", "none").run()?;
    // In the workspace a library can lean on features that another crate turns on. Its own users have no such help.
    for library in ["strata-kernels", "strata-model", "strata-runtime", "strata-server"] {
        cmd!(sh, "cargo check --package {library}").env("STRATA_CUDA_ARCHS", "none").run()?;
    }
    let needed = cmd!(sh, "cargo tree --package strata-model --edges normal").read()?;
    ensure!(!needed.contains("cudarc"), "strata-model must build without CUDA");
    windows::check(sh)?;
    cmd!(sh, "cargo clippy --locked {LOOM} --target-dir target/loom --all-targets -- --deny warnings").run()?;
    cmd!(sh, "cargo test {LOOM} --target-dir target/loom").run()?;

    // From here on, one compilation of the kernels serves all steps. The source is the same for sm_89 as for sm_86.
    sh.set_var("STRATA_CUDA_ARCHS", "75,80,86,90a,100,120");
    let programs = cargo::build(sh, &["test", "--workspace", "--no-run"])?;
    suites::check(sh, &programs)?;
    cmd!(sh, "cargo test --workspace --no-fail-fast").run()?;
    let reference = sh.var_os("STRATA_REFERENCE_DIR").map(|_| REFERENCE);
    cmd!(sh, "cargo test --workspace --tests --no-fail-fast -- --ignored --skip {GPU} {DOWNLOADS} {reference...}")
        .run()?;
    real_files::test_templates(sh, &[])?;
    test_clients(sh, &cargo::find_strata(&programs)?, &[])
}

fn check_formats(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    cmd!(sh, "cargo fmt {LOOM} --check").run()?;
    pip_install(sh, &FORMATTERS)?;
    let listed = cmd!(sh, "git ls-files *.cu *.cuh *.h").read()?;
    let sources = listed.lines();
    cmd!(sh, "{PYTHON_TOOLS}/bin/clang-format --dry-run --Werror {sources...}").run()?;
    cmd!(sh, "{PYTHON_TOOLS}/bin/ruff format --no-cache --check tests").run()?;
    cmd!(sh, "{PYTHON_TOOLS}/bin/ruff check --no-cache tests").run()?;
    check_page(sh)
}

/// Runs the formatter, linter and type checker that the chat page's package.json pins.
fn check_page(sh: &Shell) -> Result<()> {
    let _inside = sh.push_dir("strata-server/web");
    cmd!(sh, "npm install --no-package-lock --ignore-scripts --no-audit --no-fund").run()?;
    Ok(cmd!(sh, "npm run check").run()?)
}

/// Runs the Python tests, which drive `strata serve` through the official SDKs and a browser.
pub fn test_clients(sh: &Shell, strata: &Path, arguments: &[String]) -> Result<()> {
    pip_install(sh, &["--requirement", "tests/clients/requirements.txt"])?;
    let pytest = cmd!(sh, "{PYTHON_TOOLS}/bin/python -B -m pytest -p no:cacheprovider tests/clients {arguments...}");
    Ok(pytest.env("STRATA_BIN", strata).run()?)
}

fn pip_install(sh: &Shell, packages: &[&str]) -> Result<()> {
    cmd!(sh, "python3 -m venv {PYTHON_TOOLS}").run()?;
    Ok(cmd!(sh, "{PYTHON_TOOLS}/bin/python -m pip install --quiet {packages...}").run()?)
}
