//! The project's chores, run as `cargo xtask CHORE`.

mod bench;
mod cargo;
mod ci;
mod codegen;
mod dist;
mod glibc;
mod gpu_tests;
mod real_files;
mod setup;
mod suites;
mod windows;

use std::path::PathBuf;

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
    GpuTests(gpu_tests::Args),
    /// Write a synthetic model with Flash-Next's shapes and routing; see `cargo xtask twin --help`
    #[command(disable_help_flag = true)]
    Twin {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Measure the published figures: all of them, or one kind
    Bench(bench::Args),
    /// Test the server with the official SDKs and a browser (needs Python and Chromium)
    Clients {
        /// Passed on to pytest
        #[arg(last = true)]
        arguments: Vec<String>,
    },
    /// Send the server thousands of mixed requests, and check its answers and memory (takes minutes)
    Soak,
    /// Test the choice of files to download on the hub listings that llama.cpp's own tests hold
    Listings {
        /// A copy of llama.cpp's source
        llama_cpp: PathBuf,
    },
    /// Compare real chat templates' prompts with those of transformers (needs Python)
    Templates {
        /// More folders of .jinja files, besides those of the package trl
        folders: Vec<PathBuf>,
    },
    /// Check that the workspace compiles for Windows
    Windows,
    /// Run every check that needs no GPU
    Ci,
    /// Make a release archive in dist/, with code for every supported GPU
    Dist,
}

fn main() -> Result<()> {
    let chore = Chore::parse();
    // Paths that the user typed count from `here`, and the project's own from `root`.
    let (here, root) = (Shell::new()?, Shell::new()?);
    let manifest = PathBuf::from(cmd!(here, "cargo locate-project --workspace --message-format plain").read()?);
    root.change_dir(manifest.parent().context("the workspace has no folder")?);
    match chore {
        Chore::Setup => setup::run(&root),
        Chore::Codegen { check } => codegen::run(&root, check),
        Chore::GpuTests(args) => gpu_tests::run(&root, args),
        Chore::Twin { arguments } => bench::twin(&here, &arguments),
        Chore::Bench(args) => bench::run(&here, &root, args),
        Chore::Clients { arguments } => ci::test_clients(&root, &cargo::strata(&root, "dev")?, &arguments),
        Chore::Soak => suites::soak(&root),
        Chore::Templates { folders } => {
            let folders: Vec<_> = folders.iter().map(|folder| here.current_dir().join(folder)).collect();
            real_files::test_templates(&root, &folders)
        }
        Chore::Listings { llama_cpp } => suites::listings(&root, &llama_cpp),
        Chore::Windows => windows::check(&root),
        Chore::Ci => ci::run(&root),
        Chore::Dist => dist::run(&root),
    }
}

/// Whether a command succeeds. It prints nothing.
fn works(command: xshell::Cmd) -> bool {
    command.quiet().ignore_stdout().ignore_stderr().run().is_ok()
}
