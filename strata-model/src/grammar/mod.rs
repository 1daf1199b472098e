//! Grammars that hold a reply to a form, in the Lark syntax of [llguidance](https://github.com/guidance-ai/llguidance).
//!
//! [`CallFormat`] owns the spelling of tool calls, with their grammar and their parser. The functions here write the
//! grammars of answers. This crate only writes grammars: an engine compiles them and masks tokens by them.

pub(crate) mod call;
mod regex;
mod schema;

pub use call::{CallFormat, Callable};
use llguidance::api::ParserLimits;
use schema::Schema;
use serde_json::{Value, json};

/// The most subschemas, required names and enum values in one grammar. Compiling takes their square in time.
const MAX_PARTS: usize = 5000;
/// The most text that a grammar may come to.
const MAX_BYTES: usize = 1 << 20;

/// Why a reply cannot be held to a schema, a list of choices or a regular expression.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GrammarError {
    /// It is beyond the limits of size.
    #[error("it has more than {MAX_PARTS} parts, or comes to more than {MAX_BYTES} bytes of grammar")]
    TooLarge,
    /// This keyword forbids something, and no grammar can follow it.
    #[error("its `{0}` is malformed, or forbids something that a grammar cannot check")]
    Keyword(String),
    /// A value could fit several branches of a `oneOf`.
    #[error("the branches of a `oneOf` overlap: make them exclusive, or use `anyOf`")]
    Overlap,
    /// The regular expression is malformed or looks around.
    #[error("the regular expression is malformed, or has a lookaround, a word boundary or a backreference")]
    Regex,
    /// No call of this tool can be written.
    #[error("no call of `{0}` fits both its schema and the model's format of calls")]
    Uncallable(String),
}

type Result<T> = std::result::Result<T, GrammarError>;

/// The grammar of an answer that is JSON and fits `schema`.
pub fn json(schema: &Value) -> Result<String> {
    let schema = Schema::read(schema);
    if schema.parts > MAX_PARTS {
        return Err(GrammarError::TooLarge);
    }
    if let Some(keyword) = schema.unenforced {
        return Err(GrammarError::Keyword(keyword));
    }
    let schema = schema.without_one_of()?;
    // Unlimited white space would let a model that is held to a schema stall for ever.
    let options = json!({ "whitespace_pattern": r"[\x20\x0A\x09]{1,40}" });
    answer(&format!("%json {}", schema.standalone(vec![schema.root.clone()], options)))
}

/// The grammar of an answer that is one of `choices`.
pub fn choice(choices: &[String]) -> Result<String> {
    answer(&format!("CHOICE\nCHOICE: {}", Vec::from_iter(choices.iter().map(|text| literal(text))).join(" | ")))
}

/// The grammar of an answer that matches `pattern` from its start to its end.
pub fn regex(pattern: &str) -> Result<String> {
    answer(&regex::lark(&regex::whole(pattern).ok_or(GrammarError::Regex)?))
}

/// llguidance's limits for these grammars. Its defaults would end a reply in the middle of a large schema.
pub fn limits() -> ParserLimits {
    ParserLimits {
        max_items_in_row: usize::MAX / 2,
        step_max_items: usize::MAX / 2,
        initial_lexer_fuel: 50_000_000,
        step_lexer_fuel: 50_000_000,
        // A verbose error would quote the reply.
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

fn answer(body: &str) -> Result<String> {
    (body.len() <= MAX_BYTES).then(|| format!("start: {body}\n")).ok_or(GrammarError::TooLarge)
}

/// `text` as a string of Lark, which is one of JSON but for the delete character.
fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
