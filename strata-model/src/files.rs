//! How a model's files are named, and finding them by those names.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::error::{Error, Result, invalid};

/// What the name of a weights file says of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileName<'a> {
    /// The name without its ending and any shard number.
    pub stem: &'a str,
    /// How many shards there are, if it is named like `STEM-00002-of-00003.gguf`.
    pub shards: Option<usize>,
    /// What it holds.
    pub kind: FileKind,
}

/// What a weights file holds, by the conventions of those who publish them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// A model, as GGUF.
    Gguf,
    /// A model, as safetensors.
    Safetensors,
    /// A draft layer: `mtp-*.gguf`.
    Draft,
    /// A vision tower: `*mmproj*.gguf`.
    Tower,
}

impl<'a> FileName<'a> {
    /// Reads a name, whose stem keeps any folders that precede it with `/`. Gives none for a file without weights.
    pub fn parse(path: &'a str) -> Option<Self> {
        let (whole, ending) = path.rsplit_once('.')?;
        let kind = match (whole.rsplit('/').next()?, ending) {
            (_, "safetensors") => FileKind::Safetensors,
            (name, "gguf") if name.starts_with("mtp-") => FileKind::Draft,
            (name, "gguf") if name.contains("mmproj") => FileKind::Tower,
            // An importance matrix only guides quantising.
            (name, "gguf") if name.starts_with("imatrix") => return None,
            (_, "gguf") => FileKind::Gguf,
            _ => return None,
        };
        let (stem, shards) = split_shard(whole).map_or((whole, None), |(stem, count)| (stem, Some(count)));
        Some(Self { stem, shards, kind })
    }

    pub(crate) fn of(path: &'a Path) -> Option<Self> {
        Self::parse(path.file_name()?.to_str()?)
    }
}

fn split_shard(name: &str) -> Option<(&str, usize)> {
    let (rest, count) = name.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let parse = |digits: &str| digits.parse::<usize>().ok().filter(|_| digits.len() == 5);
    let (number, count) = (parse(number)?, parse(count)?);
    (1..=count).contains(&number).then_some((stem, count))
}

/// Where a model's own weights are.
pub(crate) enum Weights {
    /// One file, or any one of the shards.
    Gguf(PathBuf),
    Safetensors {
        folder: PathBuf,
        files: Vec<PathBuf>,
    },
}

/// The weights that a user means by a file or a folder.
pub(crate) fn find_weights(path: &Path) -> Result<Weights> {
    if !path.is_dir() {
        if path.is_file() && is_kind(path, FileKind::Safetensors) {
            return find_weights(&path.with_file_name("."));
        }
        return Ok(Weights::Gguf(path.to_owned()));
    }
    let mut models = list(path, FileKind::Gguf)?;
    models.dedup_by(|a, b| FileName::of(a) == FileName::of(b));
    let files = list(path, FileKind::Safetensors)?;
    match &models[..] {
        [model] => Ok(Weights::Gguf(model.clone())),
        [first, second, ..] => {
            Err(invalid!("both {} and {} are models; give the path of one", first.display(), second.display()))
        }
        [] if files.is_empty() => Err(invalid!("{} holds no model; give a .gguf file or its folder", path.display())),
        [] => Ok(Weights::Safetensors { folder: path.to_owned(), files }),
    }
}

/// The draft layers or towers that may belong to a model's file: those named after it first, then the nearest.
pub(crate) fn companions(model: &Path, kind: FileKind) -> Vec<PathBuf> {
    let Ok(model) = std::path::absolute(model) else { return Vec::new() };
    let here_and_above = model.ancestors().skip(1).take(2);
    let folders: Vec<_> = match kind {
        FileKind::Draft => model
            .parent()
            .map(Path::to_owned)
            .into_iter()
            .chain(here_and_above.map(|folder| folder.join("MTP")))
            .collect(),
        _ => here_and_above.map(Path::to_owned).collect(),
    };
    let mut found: Vec<_> = folders.iter().flat_map(|folder| list(folder, kind).unwrap_or_default()).collect();
    let stem = model_name(&model);
    found.sort_by_key(|file| !FileName::of(file).is_some_and(|name| name.stem.contains(&stem)));
    found
}

/// A GGUF file's stem, or the name of a safetensors file's folder or repository.
pub(crate) fn model_name(file: &Path) -> String {
    if !is_kind(file, FileKind::Safetensors) {
        let plain = file.file_stem().unwrap_or_default().to_string_lossy();
        return FileName::of(file).map_or(&*plain, |name| name.stem).to_owned();
    }
    // Hugging Face's cache keeps a model in `models--OWNER--NAME/snapshots/REVISION`.
    let file = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
    let mut folders = file.iter().rev().skip(1).map(|folder| folder.to_string_lossy());
    let (own, cached) = (folders.next().unwrap_or_default(), folders.nth(1).unwrap_or_default());
    cached.strip_prefix("models--").and_then(|name| name.rsplit("--").next()).unwrap_or(&own).to_owned()
}

/// One of the JSON files beside safetensors, or null if there is no such file.
pub(crate) fn read_optional_json(path: &Path) -> Result<Value> {
    if !path.is_file() {
        return Ok(Value::Null);
    }
    serde_json::from_slice(&std::fs::read(path).map_err(Error::io(path))?)
        .map_err(|cause| invalid!("{} is not valid JSON ({cause}); download it again", path.display()))
}

fn is_kind(file: &Path, kind: FileKind) -> bool {
    FileName::of(file).is_some_and(|name| name.kind == kind)
}

/// A folder's files of one kind, in order of name.
fn list(folder: &Path, kind: FileKind) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().map_err(Error::io(folder))?;
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(|file| is_kind(file, kind)).collect();
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_give_their_stem_shards_and_kind() {
        let parse = |path| FileName::parse(path).map(|name| (name.stem, name.shards, name.kind));
        assert_eq!(parse("Q4/m-1.5-00002-of-00003.gguf"), Some(("Q4/m-1.5", Some(3), FileKind::Gguf)));
        assert_eq!(parse("best-of-3.gguf"), Some(("best-of-3", None, FileKind::Gguf)));
        assert_eq!(parse("model-00001-of-00002.safetensors"), Some(("model", Some(2), FileKind::Safetensors)));
        assert_eq!(parse("MTP/mtp-m.gguf"), Some(("MTP/mtp-m", None, FileKind::Draft)));
        assert_eq!(parse("README.md"), None);
    }

    #[test]
    fn a_folder_gives_its_one_model_and_that_models_own_tower_first() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| folder.path().join(name);
        let shards = ["qwen-00001-of-00002.gguf", "qwen-00002-of-00002.gguf"];
        for name in ["imatrix.gguf", "mmproj-other.gguf", "mmproj-qwen.gguf", "mtp-qwen.gguf"].into_iter().chain(shards)
        {
            std::fs::write(path(name), "").unwrap();
        }
        assert!(matches!(find_weights(folder.path()), Ok(Weights::Gguf(file)) if file == path(shards[0])));
        let towers = companions(&path(shards[1]), FileKind::Tower);
        assert_eq!(towers[..2], [path("mmproj-qwen.gguf"), path("mmproj-other.gguf")]);
    }
}
