//! Compiled grammars, each of which tells the tokens that may follow any text that it allows.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use strata_model::Tokenizer;
use strata_model::grammar::{self, GrammarError};

use crate::{Error, Result};

/// llguidance recurses once for each property and reference, which an ordinary stack has no room for.
const COMPILER_STACK: usize = 128 << 20;
/// The characters that are plain both in a JSON string and in a call's raw value. Where any run of them is allowed,
/// llguidance takes all their tokens at once, and tries only the few others.
const PLAIN: &str = r#"[^<"\\\x00-\x1F\x7F]"#;

/// Compiles grammars for one vocabulary.
pub(crate) struct Compiler(ParserFactory);

impl Compiler {
    pub(crate) fn new(tokenizer: &Tokenizer, vocabulary: usize) -> Result<Self> {
        let stops = tokenizer.stop_ids();
        let &stop = stops.first().ok_or_else(|| Error::Schema("the model has no token that ends a reply".into()))?;
        // Markup that a reader sees, such as `<think>`, is text to a grammar, so that a value can quote it.
        let word = |id| {
            let marker = tokenizer.is_control(id).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(tokenizer.bytes(id).iter().copied()).collect()
        };
        let words: Vec<Vec<u8>> = (0..vocabulary as u32).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, stop), &words).with_eos_tokens(stops);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let slices = ["{1,10}", "{1,30}", "+"].map(|count| format!("{PLAIN}{count}"));
        let mut factory = ParserFactory::new(&tokens, Default::default(), &slices).map_err(schema_error)?;
        *factory.quiet().limits_mut() = grammar::limits();
        Ok(Self(factory))
    }

    /// Compiles what `write` returns, both on a thread with a deep stack.
    pub(crate) fn compile(&self, write: impl FnOnce() -> Result<String, GrammarError> + Send) -> Result<Grammar> {
        let started = Instant::now();
        let compile = || {
            let lark = write().map_err(schema_error)?;
            let mut fresh = Matcher::new(self.0.create_parser(TopLevelGrammar::from_lark(lark)));
            // Some grammars are found wanting only by their first mask.
            fresh.compute_mask().map_err(schema_error)?;
            Ok(Grammar::new(fresh, self.0.tok_env().clone(), started.elapsed()))
        };
        thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK).spawn_scoped(scope, compile);
            compiler.map_err(schema_error)?.join().map_err(|_| schema_error("its compiler failed"))?
        })
    }
}

/// Its answers depend only on the text that is asked about, and are quick if that is like the one before.
pub(crate) struct Grammar {
    matcher: Matcher,
    /// The tokens that `matcher` has taken.
    read: Vec<u32>,
    fresh: Matcher,
    tokens: TokEnv,
    pub(super) compiling: Duration,
}

impl Clone for Grammar {
    /// Matchers that shared their states would fail together.
    fn clone(&self) -> Self {
        Self::new(self.fresh.clone(), self.tokens.clone(), self.compiling)
    }
}

impl Grammar {
    fn new(fresh: Matcher, tokens: TokEnv, compiling: Duration) -> Self {
        Self { matcher: fresh.deep_clone(), read: Vec::new(), fresh, tokens, compiling }
    }

    /// The tokens that may follow `text`.
    pub(super) fn mask(&mut self, text: &[u32]) -> Result<SimpleVob> {
        self.ask(text, |matcher| matcher.compute_mask_or_eos().map_err(schema_error))
    }

    /// Whether nothing may follow `text`.
    pub(super) fn ends(&mut self, text: &[u32]) -> Result<bool> {
        self.ask(text, |matcher| Ok(matcher.is_stopped()))
    }

    /// Tokens for `bytes`, if a text may start with them.
    pub(crate) fn start(&mut self, bytes: &[u8]) -> Result<Option<Vec<u32>>> {
        let tokens = self.tokens.tok_trie().greedy_tokenize(bytes);
        let allowed = self.ask(&[], |matcher| matcher.validate_tokens(&tokens).map_err(schema_error))?;
        Ok((allowed == tokens.len()).then_some(tokens))
    }

    /// A matcher that has failed stays so, and it fails when it has met too many states. A fresh one has met few.
    fn ask<T>(&mut self, text: &[u32], question: impl Fn(&mut Matcher) -> Result<T>) -> Result<T> {
        self.seek(text).and_then(|()| question(&mut self.matcher)).or_else(|_| {
            (self.matcher, self.read) = (self.fresh.deep_clone(), Vec::new());
            self.seek(text).and_then(|()| question(&mut self.matcher))
        })
    }

    fn seek(&mut self, text: &[u32]) -> Result<()> {
        if let Some(error) = self.matcher.get_error() {
            return Err(schema_error(error));
        }
        if !text.starts_with(&self.read) {
            let common = self.read.iter().zip(text).take_while(|(old, new)| old == new).count();
            self.matcher.rollback(self.read.len() - common).map_err(schema_error)?;
            // llguidance would keep the mask of a text that it has forgotten, and give it for another.
            self.matcher.invalidate_bias_cache();
            self.read.truncate(common);
        }
        for &token in &text[self.read.len()..] {
            self.matcher.consume_token(token).map_err(schema_error)?;
            self.read.push(token);
        }
        Ok(())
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
