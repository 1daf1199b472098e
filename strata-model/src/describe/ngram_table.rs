//! Joins a model with an n-gram table that has a file of its own, as llama.cpp's converter writes on request.

use std::path::Path;

use strata_kernels::Format;

use crate::architecture::Architecture;
use crate::error::{Error, Result, ensure, invalid};
use crate::files::{FileKind, FileName, companions};
use crate::gguf::{Contents, FromValue, Gguf, Metadata, Value};
use crate::tensor::Tensor;
use crate::{ngram, pack};

/// Whether a model reads a table that its own files lack.
pub(crate) fn is_missing(model: &Gguf) -> Result<bool> {
    let is_model = model.contents() == Contents::Model;
    Ok(is_model && reads_table(&model.metadata)? && model.tensor(&tensor_name()).is_none())
}

/// A table without a file that fits any hash constants, so that the rest of a model can be checked.
pub(crate) fn stand_in(model: &Metadata) -> Result<Tensor> {
    let width = model.require(&format!("{}.embedding_length_per_layer_input", Architecture::of(model)?))?;
    Tensor::new(&tensor_name(), Format::F32, vec![width, u32::MAX as usize], None, 0)
}

/// Gives a model the table in a file, in place of any that it has.
pub(crate) fn open(model: &mut Gguf, path: &Path) -> Result<()> {
    attach(model, Gguf::open_one(path)?).map_err(|error| error.in_file(path))
}

pub(crate) fn attach(model: &mut Gguf, table: Gguf) -> Result<()> {
    check_fit(&model.metadata, &table)?;
    model.tensors.retain(|tensor| tensor.name() != tensor_name());
    model.append(table);
    Ok(())
}

/// Gives a model the table beside it or one level up. A wrong table gives wrong text, so nothing is guessed.
pub(crate) fn find(model: &mut Gguf) -> Result<()> {
    let path = model.paths[0].clone();
    let own_name: Option<&str> = model.metadata.get("general.name")?;
    let is_own = |table: &Gguf| {
        let name: Option<&str> = table.metadata.get("general.name").ok().flatten();
        check_fit(&model.metadata, table).is_ok() && name.zip(own_name).is_none_or(|(name, own)| name == own)
    };
    let tables = companions(&path, FileKind::NgramTable).into_iter().filter_map(|file| Gguf::open_one(&file).ok());
    let mut tables: Vec<_> = tables.filter(is_own).collect();
    // The converter ends both names with the storage type, which settles a choice between copies of one table.
    let ending = |file: &Path| FileName::of(file).and_then(|name| name.stem.rsplit('-').next().map(str::to_owned));
    if tables.iter().any(|table| ending(&table.paths[0]) == ending(&path)) {
        tables.retain(|table| ending(&table.paths[0]) == ending(&path));
    }
    match <[Gguf; 1]>::try_from(tables) {
        Ok([table]) => attach(model, table),
        Err(tables) => Err(Error::NoNgramTable {
            model: path,
            candidates: tables.into_iter().flat_map(|table| table.paths).collect(),
        }),
    }
}

fn check_fit(model: &Metadata, table: &Gguf) -> Result<()> {
    ensure!(table.contents() == Contents::NgramTable, "this is not a file that holds only an n-gram table");
    ensure!(reads_table(model)?, "the model has no use for an n-gram table; give none");
    ensure!(!pack::is_pack(model), "a pack holds its own n-gram table; give none");
    let integers = |value: &Value| Vec::<i128>::from_value(value).or_else(|| Some(vec![i128::from_value(value)?]));
    let prefix = format!("{}.ple.", Architecture::of(model)?);
    for (key, theirs) in table.metadata.iter().filter(|(key, _)| key.starts_with(&prefix)) {
        if model.get::<&Value>(key)?.is_some_and(|ours| integers(ours) != integers(theirs)) {
            return Err(invalid!(
                "this n-gram table is for another model, since its {key} differs; give the model's own"
            ));
        }
    }
    Ok(())
}

fn reads_table(model: &Metadata) -> Result<bool> {
    let layers: Option<Vec<usize>> = model.get(&format!("{}.ple.layers", Architecture::of(model)?))?;
    Ok(layers.is_some_and(|layers| !layers.is_empty()))
}

fn tensor_name() -> String {
    format!("{}.weight", ngram::TABLE)
}
