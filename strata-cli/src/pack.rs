//! `strata pack`: saves a model in the kernels' layout, with its draft layer and tower where they will be found.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use strata_model::Model;

use crate::load::FileArgs;
use crate::machine;
use crate::terminal::{self, note};

#[derive(clap::Args)]
pub struct Args {
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    files: FileArgs,
}

pub fn run(Args { output, files }: &Args) -> Result<()> {
    let model = files.open(true)?;
    let (draft, tower) = (model.draft_file.as_ref(), model.vision.as_ref().map(|tower| &tower.file));
    let mut inputs = model.files().iter().chain(draft).chain(tower);
    let is_input = output
        .canonicalize()
        .is_ok_and(|output| inputs.any(|input| input.canonicalize().is_ok_and(|input| input == output)));
    ensure!(!is_input && !output.is_dir(), "{} is a folder or part of the model; give -o a new file", output.display());
    let bytes = model.tensors().iter().map(|tensor| tensor.bytes() as u64).sum();
    machine::require_room(output, bytes).context("the pack does not fit; make room, or give -o another disk")?;

    terminal::with_bytes_bar("Packing", |progress| model.write_pack(output, progress))?;
    let pack = Model::open(output)?;
    if let Some(draft) = draft.filter(|_| pack.draft.is_none()) {
        put_beside(output, "mtp", draft)?;
    }
    if let Some(tower) = tower.filter(|_| pack.vision.is_none()) {
        put_beside(output, "mmproj", tower)?;
    }
    note!("Ready. Try: strata chat -m {}", output.display());
    Ok(())
}

/// Unlike a symbolic link, a hard link or a copy outlives `strata rm`.
fn put_beside(pack: &Path, prefix: &str, file: &Path) -> Result<()> {
    let target = pack.with_file_name(format!("{prefix}-{}.gguf", pack.file_stem().unwrap_or_default().display()));
    ensure!(!target.exists(), "{} is for another model; delete it and pack again", target.display());
    let file = file.canonicalize()?;
    let placed = fs::hard_link(&file, &target).or_else(|_| fs::copy(&file, &target).map(drop));
    placed.with_context(|| format!("cannot write {}", target.display()))
}
