//! Chooses a model, and the files that go with it, among the paths of a repository.
//!
//! Names only suggest what a file holds. Its header has the last word before it is downloaded.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use anyhow::{Result, bail, ensure};
use strata_model::{FileKind, FileName};

/// What a safetensors folder needs beside its weights, and what it may have.
const FOLDER_NEEDS: [&str; 3] = ["config.json", "tokenizer.json", "tokenizer_config.json"];
const FOLDER_MAY_HAVE: [&str; 3] = ["generation_config.json", "chat_template.jinja", "model.safetensors.index.json"];
/// Words that mark a GGUF as other engines' drafter, an adapter, or a part of a speech or picture model.
const FOREIGN: [&str; 10] =
    ["dflash", "dflash2", "dspark", "eagle3", "lora", "adapter", "vocab", "tokenizer", "vocoder", "vae"];
/// The precisions to take, best first. A draft only guesses, so small is good; a tower's loss would show.
const DRAFT_PRECISIONS: [&str; 5] = ["shared-q8_0", "q8_0", "q6_k", "q4_k_m", "q4_0"];
const TOWER_PRECISIONS: [&str; 3] = ["bf16", "f16", "f32"];
const SEPARATORS: [char; 3] = ['-', '.', '/'];

/// Which of a repository's models is meant.
#[derive(Debug, PartialEq)]
pub enum Pick {
    /// The only one there is.
    Only,
    /// The GGUF whose name ends with this, which is in lower case.
    Quant(String),
    /// The one that this file is a part of, or the only one in this folder.
    Path(String),
}

/// The paths of a repository's files, on the hub or in the cache.
pub struct Listing<'a> {
    repo: &'a str,
    paths: Vec<&'a str>,
}

impl<'a> Listing<'a> {
    pub fn new(repo: &'a str, paths: impl IntoIterator<Item = &'a str>) -> Self {
        let mut paths: Vec<_> = paths.into_iter().collect();
        paths.sort_unstable();
        Self { repo, paths }
    }

    /// The files of the model that is meant, whether or not they are all there. It is an error if several are.
    pub fn matching(&self, pick: &Pick) -> Result<Vec<&'a str>> {
        let mut models = self.stems(FileKind::Gguf);
        match pick {
            Pick::Only if models.is_empty() => return Ok(self.folder_files()),
            Pick::Only => {}
            Pick::Quant(quant) => models = with_quant(&models, quant),
            Pick::Path(path) => match FileName::parse(path) {
                Some(FileName { kind: FileKind::Gguf, stem, .. }) => models = vec![stem],
                _ if self.folder_files().contains(&&**path) => return Ok(self.folder_files()),
                _ => models.retain(|model| model.strip_prefix(path).is_some_and(|rest| rest.starts_with('/'))),
            },
        }
        ensure!(models.len() <= 1, "choose one of {}", self.choices());
        Ok(models.first().map(|model| self.shards(model)).unwrap_or_default())
    }

    /// The matching files, if they make one whole model.
    pub fn model(&self, pick: &Pick) -> Result<Vec<&'a str>> {
        let (repo, files) = (self.repo, self.matching(pick)?);
        let weights: Vec<_> = files.iter().filter_map(|path| FileName::parse(path)).collect();
        let Some(first) = weights.first() else {
            match pick {
                _ if self.quants().is_empty() => bail!("{repo} holds no model by that name in GGUF or safetensors"),
                Pick::Path(path) => bail!("{path} is no model of {repo}; choose from {}", self.choices()),
                _ => bail!("{repo} has no such quantisation; choose from {}", self.choices()),
            }
        };
        let (model, shards) = (first.stem, first.shards.unwrap_or(1));
        ensure!(weights.len() == shards, "{repo} has {} of the {shards} shards of {model}", weights.len());
        if let Some(missing) =
            FOLDER_NEEDS.iter().find(|file| first.kind == FileKind::Safetensors && !files.contains(file))
        {
            bail!("{repo} has no {missing}");
        }
        Ok(files)
    }

    /// The files of the draft layer, tower or n-gram table that suits a model's GGUF best; empty if there is none.
    pub fn companion(&self, model: &str, kind: FileKind) -> Vec<&'a str> {
        let Some(model) = FileName::parse(model).filter(|name| name.kind == FileKind::Gguf) else { return Vec::new() };
        let own = name_words(model.stem);
        let precisions = if kind == FileKind::Tower { &TOWER_PRECISIONS[..] } else { &DRAFT_PRECISIONS };
        let rank = |stem: &&str| {
            // A repository may hold several fine-tunes, each with its own.
            let likeness: i32 = name_words(stem).iter().map(|word| if own.contains(word) { 1 } else { -1 }).sum();
            let precision = precisions.iter().position(|precision| has_quant(stem, precision));
            (Reverse(likeness), precision.unwrap_or(usize::MAX), stem.len())
        };
        self.stems(kind).into_iter().min_by_key(rank).map(|stem| self.shards(stem)).unwrap_or_default()
    }

    /// For each GGUF model, the shortest ending of its name that picks it alone.
    pub fn quants(&self) -> Vec<String> {
        let models = self.stems(FileKind::Gguf);
        let label = |model: &&str| {
            let mut endings = model.rmatch_indices(SEPARATORS).map(|(at, _)| &model[at + 1..]);
            endings.find(|ending| with_quant(&models, ending) == [*model]).unwrap_or(model).to_ascii_lowercase()
        };
        models.iter().map(label).collect()
    }

    fn choices(&self) -> String {
        self.quants().iter().map(|quant| format!("{}:{quant}", self.repo)).collect::<Vec<_>>().join(", ")
    }

    fn stems(&self, kind: FileKind) -> Vec<&'a str> {
        let names = self.paths.iter().filter_map(|path| classify(path));
        let mut stems: Vec<_> = names.filter(|name| name.kind == kind).map(|name| name.stem).collect();
        stems.sort_unstable();
        stems.dedup();
        stems
    }

    /// A GGUF's shards, or the one file if the repository has it both whole and split.
    fn shards(&self, stem: &str) -> Vec<&'a str> {
        let count = |path| {
            let name = FileName::parse(path).filter(|name| name.stem == stem && name.kind != FileKind::Safetensors);
            name.map(|name| name.shards)
        };
        let fewest = self.paths.iter().filter_map(|path| count(path)).min();
        self.paths.iter().copied().filter(|path| fewest.is_some() && count(path) == fewest).collect()
    }

    /// Repositories also hold adapters and other conversions, under other names or in folders.
    fn folder_files(&self) -> Vec<&'a str> {
        let wanted = |path: &&str| {
            FileName::parse(path).is_some_and(|name| name.kind == FileKind::Safetensors && name.stem == "model")
                || FOLDER_NEEDS.contains(path)
                || FOLDER_MAY_HAVE.contains(path)
        };
        self.paths.iter().copied().filter(wanted).collect()
    }
}

/// Adds what publishers' looser habits say. `X-MTP-Q4_K_M.gguf` is a whole model that has its draft layer inside.
fn classify(path: &str) -> Option<FileName<'_>> {
    let name = FileName::parse(path)?;
    if name.kind != FileKind::Gguf {
        return Some(name);
    }
    let lower = name.stem.to_ascii_lowercase();
    let has = |word: &str| lower.split(SEPARATORS).any(|own| own == word);
    if FOREIGN.into_iter().any(has) && !has("merged") {
        return None;
    }
    let is_draft = has("draft") || lower.starts_with("mtp/");
    Some(if is_draft { FileName { kind: FileKind::Draft, ..name } } else { name })
}

/// The words of a file's own name that say which model it is of.
fn name_words(stem: &str) -> Vec<String> {
    let name = stem.rsplit('/').next().unwrap_or(stem).to_ascii_lowercase();
    let is_precision = |word: &str| {
        let bits = ["q", "iq", "f", "bf"].iter().filter_map(|prefix| word.strip_prefix(prefix));
        bits.into_iter().any(|bits| bits.starts_with(|c: char| c.is_ascii_digit()))
    };
    let is_role = |word: &str| ["mtp", "draft", "shared", "mmproj", "ple"].contains(&word);
    name.split(SEPARATORS).filter(|word| !is_precision(word) && !is_role(word)).map(str::to_owned).collect()
}

/// A model's whole name picks it even if it is the ending of another's.
fn with_quant<'a>(models: &[&'a str], quant: &str) -> Vec<&'a str> {
    let exact = models.iter().find(|model| model.eq_ignore_ascii_case(quant));
    exact.map_or_else(|| models.iter().copied().filter(|model| has_quant(model, quant)).collect(), |model| vec![*model])
}

fn has_quant(model: &str, quant: &str) -> bool {
    let model = model.to_ascii_lowercase();
    model.strip_suffix(&quant.to_ascii_lowercase()).is_some_and(|rest| rest.is_empty() || rest.ends_with(SEPARATORS))
}
