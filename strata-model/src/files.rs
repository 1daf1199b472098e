//! How a model's files are named, and finding them by those names.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::architecture::Architecture;
use crate::error::{self, Error, Result, invalid};
use crate::gguf::{Contents, Header};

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
#[non_exhaustive]
pub enum FileKind {
    /// A model, as GGUF.
    Gguf,
    /// A model, as safetensors.
    Safetensors,
    /// A draft layer: `mtp-*.gguf`.
    Draft,
    /// A vision tower: `*mmproj*.gguf`.
    Tower,
    /// An n-gram table: `ple-*.gguf`.
    NgramTable,
}

impl<'a> FileName<'a> {
    /// Reads a name, whose stem keeps any folders that precede it with `/`. Gives none for a file without weights.
    pub fn parse(path: &'a str) -> Option<Self> {
        let (whole, ending) = path.rsplit_once('.')?;
        let (name, ending) = (whole.rsplit('/').next()?.to_ascii_lowercase(), ending.to_ascii_lowercase());
        let kind = match (name.as_str(), ending.as_str()) {
            // macOS leaves `._NAME` beside each file that it copies to another system's disk.
            (name, _) if name.starts_with('.') => return None,
            (_, "safetensors") => FileKind::Safetensors,
            (name, "gguf") if name.starts_with("mtp-") => FileKind::Draft,
            (name, "gguf") if name.contains("mmproj") => FileKind::Tower,
            (name, "gguf") if name.starts_with("ple-") => FileKind::NgramTable,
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
    let mut found = models_in(path)?;
    if found.is_empty() {
        // A repository often keeps each quantisation in a folder of its own.
        found = entries(path)?.iter().filter_map(|folder| models_in(folder).ok()).flatten().collect();
    }
    match <[Weights; 1]>::try_from(found) {
        Ok([model]) => Ok(model),
        Err(none) if none.is_empty() => {
            Err(invalid!("{} holds no model; give a .gguf file or its folder", path.display()))
        }
        Err(several) => {
            let paths =
                several.into_iter().map(|(Weights::Gguf(path) | Weights::Safetensors { folder: path, .. })| path);
            let paths = error::list(&paths.collect::<Vec<_>>());
            Err(invalid!("{} holds several models ({paths}); give the path of one", path.display()))
        }
    }
}

/// The models in a folder, told from stray files by their headers.
fn models_in(folder: &Path) -> Result<Vec<Weights>> {
    let mut named = list(folder, FileKind::Gguf)?;
    named.dedup_by(|a, b| FileName::of(a) == FileName::of(b));
    let is_runnable =
        |header: Header| header.contents() == Contents::Model && Architecture::of(&header.metadata).is_ok();
    let runnable: Vec<_> = named.iter().filter(|file| Header::read(file).is_ok_and(is_runnable)).cloned().collect();
    let files = safetensors_in(folder)?;
    if runnable.is_empty() && !files.is_empty() {
        return Ok(vec![Weights::Safetensors { folder: folder.to_owned(), files }]);
    }
    // If nothing can be run, opening what looks like a model says why.
    let may_be_model = |file: &PathBuf| matches!(contents(file), None | Some(Contents::Model | Contents::LaterShard));
    let models = if runnable.is_empty() { named.into_iter().filter(may_be_model).collect() } else { runnable };
    Ok(models.into_iter().map(Weights::Gguf).collect())
}

/// A checkpoint's files. Others may lie beside them, such as the same weights under other names.
fn safetensors_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let all = list(folder, FileKind::Safetensors)?;
    let is_standard = |file: &&PathBuf| FileName::of(file).is_some_and(|name| name.stem == "model");
    let standard: Vec<_> = all.iter().filter(is_standard).cloned().collect();
    Ok(if standard.is_empty() { all } else { standard })
}

/// The draft layers, towers or tables that may belong to a model's file: those named after it first, then the nearest.
pub(crate) fn companions(model: &Path, kind: FileKind) -> Vec<PathBuf> {
    let Ok(model) = std::path::absolute(model) else { return Vec::new() };
    let mut folders: Vec<_> = model.ancestors().skip(1).take(2).map(Path::to_owned).collect();
    if kind == FileKind::Draft {
        let special = folders.iter().map(|folder| folder.join("MTP"));
        folders = folders.iter().take(1).cloned().chain(special).collect();
    }
    // Reading a header takes a while, so only a name that leaves doubt calls for it.
    let is_companion = |file: &PathBuf| match (FileName::of(file), kind) {
        (Some(name), _) if name.kind == kind => true,
        (Some(FileName { stem, kind: FileKind::Gguf, .. }), FileKind::Draft) if *file != model => {
            stem.to_ascii_lowercase().contains("mtp") && contents(file) == Some(Contents::Draft)
        }
        (Some(FileName { kind: FileKind::Gguf, .. }), FileKind::NgramTable) => {
            contents(file) == Some(Contents::NgramTable)
        }
        _ => false,
    };
    let mut found: Vec<_> =
        folders.iter().flat_map(|folder| entries(folder).unwrap_or_default()).filter(is_companion).collect();
    let stem = model_name(&model);
    found.sort_by_key(|file| !FileName::of(file).is_some_and(|name| name.stem.contains(&stem)));
    found
}

fn contents(file: &Path) -> Option<Contents> {
    Header::read(file).ok().map(|header| header.contents())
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

/// One of the text files beside safetensors, if there is such a file.
pub(crate) fn read_optional_text(path: &Path) -> Result<Option<String>> {
    path.is_file().then(|| std::fs::read_to_string(path).map_err(Error::io(path))).transpose()
}

/// One of the JSON files beside safetensors, or null if there is no such file.
pub(crate) fn read_optional_json(path: &Path) -> Result<Value> {
    let Some(text) = read_optional_text(path)? else { return Ok(Value::Null) };
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|cause| invalid!("{} is not valid JSON ({cause}); download it again", path.display()))
}

fn is_kind(file: &Path, kind: FileKind) -> bool {
    FileName::of(file).is_some_and(|name| name.kind == kind)
}

/// A folder's files of one kind, in order of name.
fn list(folder: &Path, kind: FileKind) -> Result<Vec<PathBuf>> {
    Ok(entries(folder)?.into_iter().filter(|file| is_kind(file, kind) && !file.is_dir()).collect())
}

/// Everything in a folder, in order of name.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths: Vec<_> = folder.read_dir().map_err(Error::io(folder))?.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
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
        assert_eq!(parse("ple-m.GGUF"), Some(("ple-m", None, FileKind::NgramTable)));
        assert_eq!(parse("Q4/._m.gguf"), None);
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
