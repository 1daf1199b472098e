//! The benchmarks, and the synthetic model that most published figures are from.

use std::ffi::OsStr;
use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::cargo;

pub fn twin(sh: &Shell, arguments: &[impl AsRef<OsStr>]) -> Result<()> {
    Ok(cmd!(sh, "cargo run --package strata-twin -- {arguments...}").quiet().run()?)
}

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the models, which take up to 90 GB; best a RAM disk [default: target]
    #[arg(long, value_name = "FOLDER")]
    scratch: Option<PathBuf>,
    /// Which benchmarks to run [default: all]
    kind: Option<Kind>,
    /// Passed on to them; `-- --help` lists what they take
    #[arg(allow_hyphen_values = true, requires = "kind")]
    arguments: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    /// Each architecture, storage type, device and interface, as in docs/benchmarks.md
    Table,
    /// The twin's figures, as in docs/performance.md
    Figures,
    /// Single operations
    Kernels,
}

pub fn run(here: &Shell, root: &Shell, Args { scratch, kind, arguments }: Args) -> Result<()> {
    let (scratch, arguments) = (&scratch.unwrap_or(root.current_dir().join("target")), &arguments);
    let on_models = |program: &str| {
        let strata =
            cargo::find_strata(&cargo::build(root, &["build", "--workspace", "--bins", "--example", "load"])?)?;
        let program = strata.with_file_name(program);
        anyhow::Ok(cmd!(here, "{program} {strata} {scratch} {arguments...}").run()?)
    };
    let run = |kind| match kind {
        Kind::Table => on_models("strata-table"),
        Kind::Figures => on_models("strata-figures"),
        Kind::Kernels => {
            Ok(cmd!(root, "cargo bench --package strata-kernels --bench kernels -- {arguments...}").run()?)
        }
    };
    kind.map_or(vec![Kind::Table, Kind::Figures, Kind::Kernels], |kind| vec![kind]).into_iter().try_for_each(run)
}
