//! `strata pack`: saves a model in the kernels' layout, with its draft layer and tower where they will be found.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use strata_model::{Model, Output};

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
    let beside =
        |prefix| output.with_file_name(format!("{prefix}-{}.gguf", output.file_stem().unwrap_or_default().display()));
    let draft = model.draft_file.as_ref().map(|file| (file, beside("mtp")));
    let tower = model.vision.as_ref().map(|tower| (&tower.file, beside("mmproj")));
    let draft_place = draft.as_ref().map(|(_, place)| place).filter(|place| model.with_draft(place).is_err());
    let tower_place = tower.as_ref().map(|(_, place)| place).filter(|place| model.with_vision(place).is_err());
    if let Some(taken) = draft_place.into_iter().chain(tower_place).find(|place| place.exists()) {
        bail!("{} is in the way, and is not this model's; give -o another name", taken.display());
    }
    let bytes = model.tensors().iter().map(|tensor| tensor.bytes() as u64).sum();
    machine::require_room(output, bytes).context("the pack does not fit; make room, or give -o another disk")?;

    terminal::with_bytes_bar("Packing", |progress| model.write_pack(output, progress))?;
    let pack = Model::open(output)?;
    for (file, place) in
        draft.filter(|_| pack.draft.is_none()).into_iter().chain(tower.filter(|_| pack.vision.is_none()))
    {
        duplicate(file, &place).with_context(|| format!("cannot write {}", place.display()))?;
    }
    note!("Ready. Try: strata chat -m {}", output.display());
    Ok(())
}

/// Unlike a symbolic link, a hard link or a copy outlives `strata rm`.
fn duplicate(file: &Path, place: &Path) -> Result<()> {
    if fs::hard_link(file.canonicalize()?, place).is_err() {
        let mut copy = Output::create(place, [file], |_| false)?;
        io::copy(&mut File::open(file)?, &mut copy)?;
        copy.commit()?;
    }
    Ok(())
}
