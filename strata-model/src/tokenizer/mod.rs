//! Byte-level BPE: text to token ids and back.
//!
//! The `tokenizers` crate normalises, splits and merges. Added tokens such as `<|im_end|>` are cut here instead, so
//! that the caller decides where they count.

mod detokenizer;
mod load;
mod recent;

use std::collections::HashMap;

use aho_corasick::{AhoCorasick, MatchKind};
use tokenizers::EncodeOptions;

use crate::ChatError;
pub use detokenizer::Detokenizer;
use recent::RecentTexts;

/// Tokens that end a turn or a text in the common chat formats, whatever the file names as its one end token.
const END_TOKENS: [&str; 6] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"];

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Ordinary,
    /// Markup that a reader never sees, such as `<|im_start|>`.
    Control,
    /// Markup that is part of a reply's text, such as `<think>`.
    Visible,
    /// Padding of the vocabulary, which the model was never trained to emit.
    Unused,
}

impl Kind {
    /// An entry of `tokenizer.ggml.token_type`.
    pub fn from_gguf(number: u32) -> Self {
        match number {
            2 | 3 => Self::Control,
            4 => Self::Visible,
            5 => Self::Unused,
            _ => Self::Ordinary,
        }
    }
}

/// A stretch of text without added tokens, or one added token.
pub(crate) enum Piece<'a> {
    Text(&'a str),
    Added(u32),
}

/// A model's tokenizer.
pub struct Tokenizer {
    bpe: tokenizers::Tokenizer,
    tokens: Vec<(Box<[u8]>, Kind)>,
    added: HashMap<String, u32>,
    added_finder: AhoCorasick,
    /// The id of each of the finder's patterns.
    added_ids: Vec<u32>,
    ends: Ends,
    stop_ids: Vec<u32>,
    unused_ids: Vec<u32>,
    recent: RecentTexts,
}

/// The tokens that a model's files name for the two ends of a text.
struct Ends {
    bos: Option<u32>,
    add_bos: bool,
    eos: Vec<u32>,
}

impl Tokenizer {
    fn new(bpe: tokenizers::Tokenizer, spellings: &[(&str, Kind)], ends: Ends) -> Result<Self, ChatError> {
        if let Some(id) = ends.eos.iter().chain(&ends.bos).find(|&&id| id as usize >= spellings.len()) {
            return Err(ChatError::Tokenizer(format!(
                "special token {id} lies outside its {} tokens",
                spellings.len()
            )));
        }
        let numbered = || spellings.iter().zip(0u32..);
        let (added_texts, added_ids): (Vec<&str>, Vec<u32>) = numbered()
            .filter(|((text, kind), _)| matches!(kind, Kind::Control | Kind::Visible) && !text.is_empty())
            .map(|((text, _), id)| (*text, id))
            .unzip();
        let added: HashMap<_, _> = added_texts.iter().map(|text| text.to_string()).zip(added_ids.clone()).collect();
        let added_finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(&added_texts)
            .map_err(|error| ChatError::Tokenizer(error.to_string()))?;

        let mut stop_ids = ends.eos.clone();
        stop_ids.extend(END_TOKENS.iter().filter_map(|&text| added.get(text)));
        stop_ids.sort_unstable();
        stop_ids.dedup();

        let tokens = spellings.iter().map(|&(text, kind)| match kind {
            Kind::Ordinary => (text.chars().filter_map(byte_of).collect(), kind),
            Kind::Control | Kind::Visible => (text.as_bytes().into(), kind),
            Kind::Unused => (Box::default(), kind),
        });
        Ok(Self {
            bpe,
            tokens: tokens.collect(),
            added,
            added_finder,
            added_ids,
            ends,
            stop_ids,
            unused_ids: numbered().filter(|((_, kind), _)| *kind == Kind::Unused).map(|(_, id)| id).collect(),
            recent: RecentTexts::default(),
        })
    }

    /// Encodes `text`, reading added tokens in it as those tokens. No BOS is added.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        for piece in self.pieces(text) {
            match piece {
                Piece::Text(text) => self.append_plain(text, &mut ids),
                Piece::Added(id) => ids.push(id),
            }
        }
        ids
    }

    /// A raw prompt's tokens: the BOS, if the model wants one, and then [`Self::encode`]'s.
    pub fn encode_prompt(&self, text: &str) -> Vec<u32> {
        self.bos().into_iter().chain(self.encode(text)).collect()
    }

    /// Encodes `text` with ordinary tokens only: a typed `<|im_end|>` stays ten characters.
    pub fn encode_plain(&self, text: &str) -> Vec<u32> {
        let mut ids = Vec::new();
        self.append_plain(text, &mut ids);
        ids
    }

    pub(crate) fn append_plain(&self, text: &str, ids: &mut Vec<u32>) {
        self.recent.append(text, ids, || {
            let mut tokens = Vec::with_capacity(text.len() / 3);
            self.bpe.encode_into(text, &EncodeOptions::no_specials(), &mut tokens).expect("tried while loading");
            tokens.into_iter().map(u32::from).collect()
        });
    }

    pub(crate) fn pieces<'a>(&self, text: &'a str) -> Vec<Piece<'a>> {
        let mut pieces = Vec::new();
        let mut start = 0;
        for found in self.added_finder.find_iter(text) {
            pieces.push(Piece::Text(&text[start..found.start()]));
            pieces.push(Piece::Added(self.added_ids[found.pattern().as_usize()]));
            start = found.end();
        }
        pieces.push(Piece::Text(&text[start..]));
        pieces.retain(|piece| !matches!(piece, Piece::Text("")));
        pieces
    }

    /// The text of `ids`, added tokens included. Bytes that are not UTF-8 become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.bytes(id)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// The bytes of one token, which may be part of a character. Empty for unused and unknown ids.
    pub fn bytes(&self, id: u32) -> &[u8] {
        self.tokens.get(id as usize).map_or(&[], |(bytes, _)| bytes)
    }

    /// The number of token ids.
    #[expect(clippy::len_without_is_empty, reason = "a vocabulary is never empty")]
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether `id` is an added token: markup, which ordinary text never encodes to.
    pub fn is_added(&self, id: u32) -> bool {
        matches!(self.tokens.get(id as usize), Some((_, Kind::Control | Kind::Visible)))
    }

    /// Whether `id` is an added token that is left out of a reply's text.
    pub fn is_control(&self, id: u32) -> bool {
        matches!(self.tokens.get(id as usize), Some((_, Kind::Control)))
    }

    /// The id of the added token spelt `text`.
    pub fn added_token(&self, text: &str) -> Option<u32> {
        self.added.get(text).copied()
    }

    pub(crate) fn added_texts(&self) -> impl Iterator<Item = &str> {
        self.added.keys().map(String::as_str)
    }

    /// The ids that end a reply, ascending.
    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    /// The ids that must never be sampled, ascending.
    pub fn unused_ids(&self) -> &[u32] {
        &self.unused_ids
    }

    /// The token that a raw prompt starts with, if the model wants one.
    pub fn bos(&self) -> Option<u32> {
        self.ends.bos.filter(|_| self.ends.add_bos)
    }

    /// The token that the model's files name as the end of a reply.
    pub fn eos(&self) -> Option<u32> {
        self.ends.eos.first().copied()
    }

    /// The spellings of the BOS and EOS tokens, which templates read as variables.
    pub fn end_texts(&self) -> (String, String) {
        (self.decode(self.ends.bos.as_slice()), self.decode(self.eos().as_slice()))
    }
}

/// Inverts GPT-2's byte alphabet, which keeps printable bytes and numbers the other 68 from U+0100 in order.
fn byte_of(letter: char) -> Option<u8> {
    match letter as u32 {
        code @ 0..0x100 => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7F) as u8),
        0x143 => Some(0xAD),
        _ => None,
    }
}
