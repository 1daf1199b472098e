//! What a model's name stands for: repositories, and the files to take from each.

use anyhow::{Result, bail, ensure};
use strata_model::{FileKind, FileName};

/// The published quantisations of Flash-Next, fastest first, with the bytes of weights in each.
pub const FLASH_NEXT: [(&str, u64); 4] =
    [("q2_0", 37_600_000_000), ("iq2_xs", 39_200_000_000), ("iq3_xxs", 47_000_000_000), ("iq3_s", 54_800_000_000)];
pub const FLASH_NEXT_REPO: &str = "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF";
const FLASH_NEXT_COMMIT: &str = "ed59f92082b1e93c0e96d60a8b11aab089b52f09";
const FLASH_NEXT_TOWER: &str = "mmproj-Qwen3.8-Flash-Next-BF16.gguf";
const DRAFT_REPO: &str = "unsloth/Qwen3.8-Flash-Next-GGUF";
const DRAFT_FILE: &str = "MTP/mtp-Qwen3.8-Flash-Next-shared-Q8_0.gguf";
pub const SMOLLM2: &str = "smollm2";
const SMOLLM2_REPO: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// What a safetensors folder needs beside its weights, and what it may have.
const FOLDER_NEEDS: [&str; 3] = ["config.json", "tokenizer.json", "tokenizer_config.json"];
const FOLDER_MAY_HAVE: [&str; 3] = ["generation_config.json", "chat_template.jinja", "model.safetensors.index.json"];

/// A model on the hub: its weights, and the optional files that go with them.
pub struct Name {
    pub model: Source,
    pub draft: Option<Source>,
    pub tower: Option<Source>,
}

/// Some files of one repository.
pub struct Source {
    pub repo: String,
    pub revision: &'static str,
    pick: Pick,
}

enum Pick {
    /// The shards of the GGUF of this quantisation; with none, the only model there is.
    Model(Option<String>),
    File(&'static str),
}

impl Name {
    /// Reads `smollm2`, `flash-next[:quant]` or `owner/repo[:quant]`.
    pub fn parse(text: &str) -> Result<Self> {
        let (base, quant) = text.split_once(':').map_or((text, None), |(base, quant)| (base, Some(quant)));
        let quant = quant.map(str::to_ascii_lowercase);
        let source = |repo: &str, revision, pick| Source { repo: repo.to_owned(), revision, pick };
        let alone = |repo, quant| Self { model: source(repo, "main", Pick::Model(quant)), draft: None, tower: None };
        match base {
            "flash-next" => {
                let quant = quant.unwrap_or_else(|| FLASH_NEXT[0].0.to_owned());
                let known = FLASH_NEXT.map(|(quant, _)| quant);
                ensure!(known.contains(&&*quant), "flash-next has no `{quant}`; choose from {}", known.join(", "));
                Ok(Self {
                    model: source(FLASH_NEXT_REPO, FLASH_NEXT_COMMIT, Pick::Model(Some(quant))),
                    draft: Some(source(DRAFT_REPO, "main", Pick::File(DRAFT_FILE))),
                    tower: Some(source(FLASH_NEXT_REPO, FLASH_NEXT_COMMIT, Pick::File(FLASH_NEXT_TOWER))),
                })
            }
            SMOLLM2 => Ok(alone(SMOLLM2_REPO, quant)),
            repo if is_repo(repo) => Ok(alone(repo, quant)),
            _ => bail!("`{text}` is not a model's name; try flash-next, smollm2 or owner/repo:quant"),
        }
    }

    /// The draft layer and the vision tower, where the model has them.
    pub fn extras(&self) -> impl Iterator<Item = &Source> {
        self.draft.iter().chain(&self.tower)
    }
}

/// The names that need no repository.
pub fn short_names() -> impl Iterator<Item = String> {
    FLASH_NEXT.iter().map(|(quant, _)| flash_next(quant)).chain([SMOLLM2.to_owned()])
}

pub fn flash_next(quant: &str) -> String {
    format!("flash-next:{quant}")
}

impl Source {
    /// Those of a repository's `paths` that this source wants, whether or not they are all there. It is an error
    /// if they belong to several models.
    pub fn matching<'a>(&self, paths: &[&'a str]) -> Result<Vec<&'a str>> {
        let has_gguf = paths.iter().any(|path| gguf_model(path).is_some());
        let wanted = |path: &&str| match &self.pick {
            Pick::File(file) => path == file,
            Pick::Model(Some(quant)) => gguf_model(path).is_some_and(|model| has_quant(model, quant)),
            Pick::Model(None) if has_gguf => gguf_model(path).is_some(),
            Pick::Model(None) => {
                is_model_safetensors(path) || FOLDER_NEEDS.contains(path) || FOLDER_MAY_HAVE.contains(path)
            }
        };
        let mut files: Vec<_> = paths.iter().copied().filter(wanted).collect();
        files.sort_unstable();
        ensure!(quants(&files).len() <= 1, "choose one of {}", self.choices(paths));
        Ok(files)
    }

    /// The matching files, if they make one whole model.
    pub fn select<'a>(&self, paths: &[&'a str]) -> Result<Vec<&'a str>> {
        let (repo, files) = (&self.repo, self.matching(paths)?);
        let weights: Vec<_> = files.iter().filter_map(|path| FileName::parse(path)).collect();
        let Some(first) = weights.first() else {
            match &self.pick {
                Pick::File(file) => bail!("{repo} has no {file}"),
                _ if quants(paths).is_empty() => bail!("{repo} holds no model by that name in GGUF or safetensors"),
                _ => bail!("{repo} has no such quantisation; choose from {}", self.choices(paths)),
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

    fn choices(&self, paths: &[&str]) -> String {
        quants(paths).iter().map(|quant| format!("{}:{quant}", self.repo)).collect::<Vec<_>>().join(", ")
    }
}

/// For each GGUF model among `paths`, the shortest ending of its name that picks it alone.
pub fn quants(paths: &[&str]) -> Vec<String> {
    let mut models: Vec<_> = paths.iter().filter_map(|path| gguf_model(path)).collect();
    models.sort_unstable();
    models.dedup();
    let label = |model: &&str| {
        let mut endings = model.rmatch_indices(SEPARATORS).map(|(at, _)| &model[at + 1..]);
        let unique = |ending: &&str| models.iter().filter(|other| has_quant(other, ending)).count() == 1;
        endings.find(unique).unwrap_or(model).to_ascii_lowercase()
    };
    models.iter().map(label).collect()
}

const SEPARATORS: [char; 3] = ['-', '.', '/'];

fn has_quant(model: &str, quant: &str) -> bool {
    let model = model.to_ascii_lowercase();
    model.strip_suffix(&quant.to_ascii_lowercase()).is_some_and(|rest| rest.is_empty() || rest.ends_with(SEPARATORS))
}

/// The model that a file belongs to, if it is a model's GGUF.
fn gguf_model(path: &str) -> Option<&str> {
    FileName::parse(path).filter(|name| name.kind == FileKind::Gguf).map(|name| name.stem)
}

/// Repositories also hold adapters and other conversions, under other names or in folders.
fn is_model_safetensors(path: &str) -> bool {
    FileName::parse(path).is_some_and(|name| name.kind == FileKind::Safetensors && name.stem == "model")
}

fn is_repo(text: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.split_once('/').is_some_and(|(owner, repo)| is_word(owner) && is_word(repo) && !repo.ends_with(".gguf"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATHS: [&str; 6] = [
        "README.md",
        "mmproj-m-Q4_K_XL.gguf",
        "m-IQ2_XS.gguf",
        "m-UD-IQ2_XS.gguf",
        "Q4_K_XL/m-Q4_K_XL-00002-of-00002.gguf",
        "Q4_K_XL/m-Q4_K_XL-00001-of-00002.gguf",
    ];

    fn select(name: &str, paths: &[&'static str]) -> Result<Vec<&'static str>> {
        Name::parse(name)?.model.select(paths)
    }

    #[test]
    fn a_quantisation_picks_its_shards_in_order() {
        assert_eq!(select("o/r:q4_k_xl", &PATHS).unwrap(), [PATHS[5], PATHS[4]]);
        assert!(select("o/r:q4_k_xl", &PATHS[..5]).unwrap_err().to_string().contains("1 of the 2 shards"));
        assert!(select("o/r:k_xl", &PATHS).is_err());
    }

    #[test]
    fn an_ambiguous_name_offers_choices_that_work() {
        let message = select("o/r:iq2_xs", &PATHS).unwrap_err().to_string();
        assert_eq!(message, "choose one of o/r:q4_k_xl, o/r:m-iq2_xs, o/r:ud-iq2_xs");
        assert_eq!(select("o/r:m-iq2_xs", &PATHS).unwrap(), [PATHS[2]]);
    }

    #[test]
    fn paths_are_not_names() {
        for text in ["../x", "a/b/c", "models/x.gguf", "/x", "llama", "flash-next:q9"] {
            assert!(Name::parse(text).is_err(), "{text}");
        }
    }
}
