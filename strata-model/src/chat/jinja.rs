//! Jinja as `transformers` sets it up for chat templates.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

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
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
            Err(Error::from(ErrorKind::InvalidOperation).with_source(Raised(message)))
        });
        environment.add_template_owned(NAME, source.to_owned()).map_err(explain)?;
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

/// Python's `json.dumps` without ASCII escapes. Jinja's own filter would escape HTML.
fn to_json(value: Value, options: Kwargs) -> Result<String, Error> {
    let mut json = Vec::new();
    let written = match options.get::<Option<u8>>("indent")? {
        Some(width) => {
            let indent = vec![b' '; width.into()];
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    };
    written.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(String::from_utf8_lossy(&json).into_owned())
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(b": ")
    }
}
