//! Jinja as `transformers` sets it up for chat templates.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};

use super::python::{to_json, to_text};
use crate::ChatError;

const NAME: &str = "chat";
/// A downloaded template may loop for ever, so it gets this many steps and some more for each byte of its input.
const BASE_FUEL: u64 = 2_000_000;
const FUEL_PER_BYTE: u64 = 64;

/// Marks an error as the template's own verdict on its input.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Raised(String);

#[derive(Clone, Debug)]
pub(super) struct Jinja(Environment<'static>);

impl Jinja {
    pub(super) fn compile(source: &str) -> Result<Self, ChatError> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(explain)?);
        environment.set_debug(false);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_formatter(|output, _, value| Ok(output.write_str(&to_text(value))?));
        environment.add_filter("string", to_text);
        environment.add_filter("tojson", to_json);
        // In Python, texts and dictionaries are sequences too, and `None` is not an empty one.
        environment.add_test("sequence", is_iterable);
        environment.add_test("iterable", is_iterable);
        environment.add_function("strftime_now", strftime_now);
        environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
            Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
        });
        let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        environment.add_template_owned(NAME, without_generation_tags(&source)).map_err(explain)?;
        Ok(Self(environment))
    }

    pub(super) fn render(&self, variables: &serde_json::Value) -> Result<String, ChatError> {
        let mut environment = self.0.clone();
        environment.set_fuel(Some(BASE_FUEL + FUEL_PER_BYTE * size(variables)));
        environment.get_template(NAME).and_then(|template| template.render(Serde(variables))).map_err(explain)
    }
}

fn size(value: &serde_json::Value) -> u64 {
    match value {
        serde_json::Value::String(text) => text.len() as u64,
        serde_json::Value::Array(items) => items.iter().map(size).sum(),
        serde_json::Value::Object(fields) => fields.iter().map(|(key, value)| key.len() as u64 + size(value)).sum(),
        _ => 1,
    }
}

fn explain(error: Error) -> ChatError {
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    match causes.find_map(|cause| cause.downcast_ref::<Raised>()) {
        Some(Raised(message)) => ChatError::Refused(super::mask::unmask(message).into_owned()),
        None => ChatError::Template(error.to_string()),
    }
}

/// `{% generation %}` marks the assistant's text for training. In a prompt it only opens a scope, as `with` does.
fn without_generation_tags(source: &str) -> String {
    let is_padding = |character: char| character.is_whitespace() || matches!(character, '-' | '+');
    let pieces = source.split("{%").map(|piece| match piece.split_once("%}") {
        Some((tag, _)) if matches!(tag.trim_matches(is_padding), "generation" | "endgeneration") => {
            piece.replacen("generation", "with", 1)
        }
        _ => piece.to_owned(),
    });
    pieces.collect::<Vec<_>>().join("{%")
}

fn is_iterable(value: &Value) -> bool {
    value.kind() != ValueKind::None && value.try_iter().is_ok()
}

/// The local time, as C's `strftime` spells it.
fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("`{format}` is not a format for a time")))?;
    Ok(text)
}
