//! Limits on what a reply may say, as a mask of allowed tokens for each row of a window.
//!
//! A row's mask depends only on the tokens before it, drafts included, so drafts stay on and change nothing.

mod grammar;

use std::sync::Arc;
use std::thread;

pub(crate) use grammar::Calls;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;
use strata_model::Tokenizer;

use crate::{Error, Result};

/// llguidance recurses once for each property and reference, which an ordinary stack has no room for.
const COMPILER_STACK: usize = 128 << 20;

/// Compiles grammars for one vocabulary.
pub(crate) struct Grammars(ParserFactory);

impl Grammars {
    pub(crate) fn new(tokenizer: &Tokenizer, vocabulary: usize) -> Result<Self> {
        let stops = tokenizer.stop_ids();
        let &stop = stops.first().ok_or_else(|| Error::Schema("the model has no token that ends a reply".into()))?;
        let mut words: Vec<Vec<u8>> = (0..tokenizer.len() as u32)
            .map(|id| {
                let marker = tokenizer.is_added(id).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
                marker.into_iter().chain(tokenizer.bytes(id).iter().copied()).collect()
            })
            .collect();
        tokenizer.unused_ids().iter().for_each(|&id| words[id as usize].clear());
        words.resize(vocabulary, Vec::new());
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, stop), &words).with_eos_tokens(stops);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(schema_error)?;
        // A verbose error would quote the reply.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    /// A matcher for an answer that is JSON fitting `schema`, or `calls`. At least one is given.
    pub(crate) fn compile(
        &self,
        schema: Option<&Value>,
        calls: Option<&Calls>,
        after_thinking: bool,
    ) -> Result<Matcher> {
        let grammar = TopLevelGrammar::from_lark(grammar::lark(schema, calls, after_thinking)?);
        let compile = || {
            let mut matcher = Matcher::new(self.0.create_parser(grammar));
            // Some grammars are found wanting only by their first mask.
            matcher.compute_mask().map_err(schema_error)?;
            Ok(matcher)
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK).spawn_scoped(scope, compile);
            compiler.map_err(schema_error)?.join().map_err(|_| schema_error("its compiler failed"))?
        })
    }
}

/// Keeps what llguidance says, without the lines in which it quotes the grammar.
fn schema_error(error: impl ToString) -> Error {
    let text = error.to_string();
    let mut lines = text.lines();
    let first = lines.next().unwrap_or_default();
    let first = first.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(first, |(_, rest)| rest);
    let causes = lines.filter_map(|line| line.strip_prefix("error:"));
    Error::Schema(first.chars().take(300).chain(causes.flat_map(str::chars)).collect())
}

/// Where a reply stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// In its reasoning, which the token `close` ends, and must after `budget` more tokens.
    Thinking {
        close: u32,
        budget: usize,
    },
    Answering,
    /// Past the one call that it may make.
    Over,
}

/// The limits on one reply.
pub(crate) struct Constraint {
    pub vocabulary: usize,
    pub stop_tokens: Vec<u32>,
    pub phase: Phase,
    /// The answer's grammar.
    pub matcher: Option<Matcher>,
    /// The token that ends a call, if the reply must end with its first.
    pub last_call_end: Option<u32>,
}

impl Constraint {
    /// Cuts `drafts` before the first that is not allowed, and returns a mask for each row: one more than drafts.
    pub(crate) fn masks(&mut self, drafts: &mut Vec<u32>) -> Result<Vec<Option<SimpleVob>>> {
        let (phase, mut matched) = (self.phase, 0);
        let mut masks = vec![self.mask()?];
        for &draft in drafts.iter() {
            let forbidden = masks[masks.len() - 1].as_ref().is_some_and(|mask| !mask.is_allowed(draft));
            if forbidden || self.stop_tokens.contains(&draft) {
                break;
            }
            matched += usize::from(self.phase == Phase::Answering);
            self.advance(&[draft])?;
            masks.push(self.mask()?);
        }
        drafts.truncate(masks.len() - 1);
        self.phase = phase;
        if let Some(matcher) = &mut self.matcher {
            matcher.rollback(matched).map_err(schema_error)?;
        }
        Ok(masks)
    }

    /// Takes tokens that their masks allowed.
    pub(crate) fn advance(&mut self, tokens: &[u32]) -> Result<()> {
        for &token in tokens {
            if let (Phase::Answering, Some(matcher)) = (self.phase, &mut self.matcher) {
                matcher.consume_token(token).map_err(schema_error)?;
            }
            self.phase = match self.phase {
                Phase::Thinking { close, .. } if token == close => Phase::Answering,
                Phase::Thinking { close, budget } => Phase::Thinking { close, budget: budget.saturating_sub(1) },
                Phase::Answering if Some(token) == self.last_call_end => Phase::Over,
                phase => phase,
            };
        }
        Ok(())
    }

    fn mask(&mut self) -> Result<Option<SimpleVob>> {
        let only = |tokens: &[u32]| {
            let mut mask = SimpleVob::alloc(self.vocabulary);
            tokens.iter().for_each(|&token| mask.allow_token(token));
            mask
        };
        Ok(match (self.phase, &mut self.matcher) {
            (Phase::Thinking { close, budget: 0 }, _) => Some(only(&[close])),
            // Stopping here would leave out the answer that the grammar promises.
            (Phase::Thinking { .. }, Some(_)) => Some(only(&self.stop_tokens).negated()),
            (Phase::Answering, Some(matcher)) => Some(matcher.compute_mask_or_eos().map_err(schema_error)?),
            (Phase::Over, _) => Some(only(&self.stop_tokens)),
            (_, None) => None,
        })
    }
}
