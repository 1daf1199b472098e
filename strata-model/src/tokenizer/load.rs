//! Builds a [`Tokenizer`] from GGUF metadata or from a Hugging Face folder.

use std::path::Path;

use serde_json::Value;
use tokenizers::models::bpe::{BPE, BpeConfig};
use tokenizers::normalizers::NFC;
use tokenizers::pipeline::{Model as Merging, Normalizer, PreTokenizer};
use tokenizers::pre_tokenizers::{Digits, Sequence, Split, SplitPattern};
use tokenizers::{EncodeOptions, RegexPattern, RegexSyntax, SplitDelimiterBehavior};

use super::{Ends, Kind, Tokenizer};
use crate::files::read_optional_json;
use crate::gguf::Metadata;
use crate::{ChatError, Model};

// The `tokenizers` crate picks a fast splitter by a pattern's exact text.
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Bounds what an id in `tokenizer.json` can make us allocate.
const MAX_TOKENS: u64 = 1 << 22;

/// What a GGUF's `tokenizer.ggml.pre` stands for.
#[derive(Default)]
struct Recipe {
    pattern: &'static str,
    nfc: bool,
    isolates_digits: bool,
    /// Whether a word that is in the vocabulary is taken whole, whatever the merges would make of it.
    whole_words: bool,
    adds_bos: bool,
}

impl Recipe {
    fn named(name: &str) -> Result<Self, ChatError> {
        let plain = Self::default();
        Ok(match name {
            "qwen35" => Self { pattern: QWEN35, nfc: true, ..plain },
            "qwen2" | "deepseek-r1-qwen" => Self { pattern: QWEN2, nfc: true, ..plain },
            "smollm" | "starcoder" | "refact" => Self { pattern: GPT2, isolates_digits: true, ..plain },
            "llama-bpe" | "llama3" | "llama-v3" => Self { pattern: LLAMA3, whole_words: true, adds_bos: true, ..plain },
            "tekken" => Self { pattern: TEKKEN, whole_words: true, adds_bos: true, ..plain },
            "dbrx" | "smaug-bpe" => Self { pattern: LLAMA3, ..plain },
            "gpt-2" => Self { pattern: GPT2, ..plain },
            other => {
                return Err(unusable(format!(
                    "it splits text by `{other}`; Strata knows qwen35, qwen2, smollm, starcoder, llama-bpe, tekken, \
                     dbrx and gpt-2. A safetensors folder with a tokenizer.json may work"
                )));
            }
        })
    }

    fn build(&self, config: BpeConfig) -> tokenizers::Result<tokenizers::Tokenizer> {
        let pattern = SplitPattern::Regex(RegexPattern::new(self.pattern.to_owned(), RegexSyntax::Oniguruma));
        let mut split = PreTokenizer::Split(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?);
        if self.isolates_digits {
            split = PreTokenizer::Sequence(Sequence::new(vec![PreTokenizer::Digits(Digits::new(true)), split]));
        }
        Ok(tokenizers::Tokenizer::from_parts(
            tokenizers::vocab::AddedVocabulary::new(),
            self.nfc.then_some(Normalizer::NFC(NFC)).into_iter().collect(),
            None,
            split,
            Merging::BPE(BPE::from_config(config)?),
            Default::default(),
            None,
            Default::default(),
            None,
            None,
        ))
    }
}

impl Model {
    /// Builds the model's tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer, ChatError> {
        self.folder().map_or_else(|| Tokenizer::from_gguf(self.metadata()), Tokenizer::from_folder)
    }
}

impl Tokenizer {
    /// The tokenizer that a GGUF's `tokenizer.ggml.*` keys describe.
    pub fn from_gguf(metadata: &Metadata) -> Result<Self, ChatError> {
        let family: &str = metadata.require("tokenizer.ggml.model").map_err(unusable)?;
        if family != "gpt2" {
            return Err(unusable(format!(
                "it is of the kind `{family}`, and only byte-level BPE (`gpt2`) is supported"
            )));
        }
        let recipe = Recipe::named(metadata.require("tokenizer.ggml.pre").map_err(unusable)?)?;
        let texts: Vec<&str> = metadata.require("tokenizer.ggml.tokens").map_err(unusable)?;
        let types: Vec<u32> = metadata.require("tokenizer.ggml.token_type").map_err(unusable)?;
        let merges: Vec<&str> = metadata.require("tokenizer.ggml.merges").map_err(unusable)?;
        if types.len() != texts.len() {
            return Err(unusable(format!("it has {} tokens but {} token types", texts.len(), types.len())));
        }
        let kinds = types.into_iter().map(Kind::from_gguf);
        let spellings: Vec<(&str, Kind)> = texts.into_iter().zip(kinds).collect();

        let mut config = BpeConfig::default();
        config.byte_level = true;
        config.ignore_merges = recipe.whole_words;
        let ordinary = spellings.iter().zip(0..).filter(|((_, kind), _)| *kind == Kind::Ordinary);
        config.vocab.reserve(spellings.len());
        config.vocab.extend(ordinary.map(|((text, _), id)| (text.to_string(), id)));
        for merge in merges {
            let (left, right) = merge.split_once(' ').ok_or_else(|| unusable(format!("`{merge}` is not a merge")))?;
            config.merges.push((left.into(), right.into()));
        }

        let id = |name| metadata.get::<u32>(&format!("tokenizer.ggml.{name}_token_id")).map_err(unusable);
        let ends = Ends {
            bos: id("bos")?,
            add_bos: metadata.get("tokenizer.ggml.add_bos_token").map_err(unusable)?.unwrap_or(recipe.adds_bos),
            eos: [id("eos")?, id("eot")?, id("eom")?].into_iter().flatten().collect(),
        };
        Self::new(recipe.build(config).map_err(unusable)?, &spellings, ends)
    }

    /// The tokenizer in a folder's `tokenizer.json`, with the special tokens that its other JSON files name.
    pub fn from_folder(folder: &Path) -> Result<Self, ChatError> {
        let read = |name| read_optional_json(&folder.join(name)).map_err(unusable);
        let mut file = read("tokenizer.json")?;
        if !file.is_object() {
            return Err(unusable(format!("{} holds no tokenizer.json", folder.display())));
        }
        if file["model"]["byte_level"] != true && !file["decoder"].to_string().contains("ByteLevel") {
            return Err(unusable("only byte-level BPE is supported"));
        }
        let added = std::mem::replace(&mut file["added_tokens"], Value::Array(Vec::new()));
        let post_processor = file["post_processor"].take();
        for unwanted in ["truncation", "padding"] {
            file[unwanted].take();
        }
        let bpe = tokenizers::from_str(&file.to_string()).map_err(unusable)?;
        // A split pattern that the library cannot run shows only on use.
        bpe.encode_into("a 1", &EncodeOptions::no_specials(), &mut Vec::new()).map_err(unusable)?;

        let ordinary = file["model"]["vocab"].as_object().into_iter().flatten();
        let ordinary = ordinary.map(|(text, id)| (id, Some(text.as_str()), Kind::Ordinary));
        let added = added.as_array().into_iter().flatten().map(|token| {
            let kind = if token["special"] == true { Kind::Control } else { Kind::Visible };
            (&token["id"], token["content"].as_str(), kind)
        });
        let mut spellings = Vec::new();
        for (id, text, kind) in ordinary.chain(added) {
            let (Some(id @ ..MAX_TOKENS), Some(text)) = (id.as_u64(), text) else {
                return Err(unusable(format!("its token {id} is malformed")));
            };
            spellings.resize(spellings.len().max(id as usize + 1), ("", Kind::Unused));
            spellings[id as usize] = (text, kind);
        }

        let config = read("tokenizer_config.json")?;
        let named = |key: &str| {
            let text = config[key].as_str().or(config[key]["content"].as_str())?;
            spellings.iter().position(|&(own, _)| own == text).map(|id| id as u32)
        };
        let generation = read("generation_config.json")?;
        let listed = &generation["eos_token_id"];
        let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
        let listed = listed.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok());
        let ends = Ends {
            bos: named("bos_token"),
            add_bos: config["add_bos_token"].as_bool().unwrap_or(post_processor.to_string().contains("SpecialToken")),
            eos: named("eos_token").into_iter().chain(listed).collect(),
        };
        Self::new(bpe, &spellings, ends)
    }
}

fn unusable(reason: impl ToString) -> ChatError {
    ChatError::Tokenizer(reason.to_string())
}
