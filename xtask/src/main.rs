//! The project's chores, run as `cargo xtask CHORE`.

mod cargo;
mod ci;
mod codegen;
mod dist;
mod gpu_tests;
mod setup;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use xshell::{Shell, cmd};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "The project's chores")]
enum Chore {
    /// Install nvcc, without root, where the build finds it
    Setup,
    /// Write the Rust bindings of strata.h (needs libclang)
    Codegen {
        /// Change nothing, and fail if the bindings are stale
        #[arg(long)]
        check: bool,
    },
    /// Run the tests that need a GPU
    GpuTests {
        /// Pack them with the binary into dist/, for a machine without cargo
        #[arg(long)]
        pack: bool,
    },
    /// Run the kernel benchmarks, then `strata bench`
    Bench {
        /// The model to time
        #[arg(short, long)]
        model: String,
        /// Passed on to `strata bench`
        #[arg(last = true)]
        arguments: Vec<String>,
    },
    /// Test the server with the official SDKs and a browser (needs Python and Chromium)
    Clients {
        /// Passed on to pytest
        #[arg(last = true)]
        arguments: Vec<String>,
    },
    /// Run every check that needs no GPU
    Ci,
    /// Make a release archive in dist/, with code for every supported GPU
    Dist,
}

fn main() -> Result<()> {
    let chore = Chore::parse();
    let sh = Shell::new()?;
    let manifest = PathBuf::from(cmd!(sh, "cargo locate-project --workspace --message-format plain").read()?);
    let root: &Path = manifest.parent().context("the workspace has no folder")?;
    // Paths that the user typed count from where the user stands.
    if let Chore::Bench { model, arguments } = chore {
        cmd!(sh, "cargo bench --workspace --bench *").run()?;
        return Ok(cmd!(sh, "cargo run --release --package strata-cli -- bench --model {model} {arguments...}").run()?);
    }
    sh.change_dir(root);
    match chore {
        Chore::Setup => setup::run(&sh),
        Chore::Codegen { check } => codegen::run(&sh, check),
        Chore::GpuTests { pack: false } => gpu_tests::run(&sh),
        Chore::GpuTests { pack: true } => gpu_tests::pack(&sh),
        Chore::Clients { arguments } => ci::test_clients(&sh, &cargo::strata(&sh, "dev")?, &arguments),
        Chore::Ci => ci::run(&sh),
        Chore::Dist => dist::run(&sh),
        Chore::Bench { .. } => Ok(()),
    }
}
