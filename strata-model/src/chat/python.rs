//! Values spelt as Python spells them, since that is what models saw in training: `str` and `json.dumps`.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind};
use serde_json::Value;

use super::mask;

/// Python's `str`. The library's own text differs from it only in very small and very large floats.
pub(super) fn to_text(value: &minijinja::Value) -> String {
    match value.kind() {
        ValueKind::Number | ValueKind::Seq | ValueKind::Map => repr(value, 0),
        _ => value.to_string(),
    }
}

fn repr(value: &minijinja::Value, depth: usize) -> String {
    /// A template can build a value that holds itself.
    const MAX_DEPTH: usize = 128;
    let inner = |value: &minijinja::Value| repr(value, depth + 1);
    let list = |spell: &dyn Fn(minijinja::Value) -> String| {
        value.try_iter().into_iter().flatten().map(spell).collect::<Vec<_>>().join(", ")
    };
    match value.kind() {
        _ if depth > MAX_DEPTH => "...".to_owned(),
        ValueKind::Number if !value.is_integer() => float(value.clone().try_into().unwrap_or_default()),
        ValueKind::Seq if !value.is_tuple() => format!("[{}]", list(&|item| inner(&item))),
        ValueKind::Map => {
            let field = |key| format!("{}: {}", inner(&key), inner(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", list(&field))
        }
        _ => format!("{value:?}"),
    }
}

/// Rust and Python take to an exponent at the same sizes, but Python gives it a sign and two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// The `tojson` filter of `transformers`. Jinja's own would escape HTML.
pub(super) fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let invalid = |reason: String| Error::new(ErrorKind::InvalidOperation, reason);
    let indent = options.get::<Option<u8>>("indent")?.map(|width| " ".repeat(width.into()));
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(pair) => pair.try_into().map_err(|_| invalid("tojson takes two separators".into()))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (sorts, ascii_only) = (flag("sort_keys")?, flag("ensure_ascii")?);
    options.assert_all_used()?;

    let mut value = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if sorts {
        value.sort_all_objects();
    }
    let mut writer = Writer { text: String::new(), indent, separators, ascii_only };
    writer.value(&value, 0);
    Ok(writer.text)
}

struct Writer {
    text: String,
    indent: Option<String>,
    /// Between items, and after a key.
    separators: [String; 2],
    ascii_only: bool,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) {
        match value {
            Value::Array(items) => self.items(['[', ']'], items.iter().map(|item| (None, item)), depth),
            Value::Object(fields) => self.items(['{', '}'], fields.iter().map(|(key, item)| (Some(key), item)), depth),
            Value::String(text) => self.string(text),
            Value::Number(number) if number.is_f64() => self.text += &float(number.as_f64().unwrap_or_default()),
            plain => self.text += &plain.to_string(),
        }
    }

    fn items<'a>(
        &mut self,
        [open, close]: [char; 2],
        items: impl ExactSizeIterator<Item = (Option<&'a String>, &'a Value)>,
        depth: usize,
    ) {
        let count = items.len();
        self.text.push(open);
        for (index, (key, item)) in items.enumerate() {
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(key);
                self.text += &self.separators[1];
            }
            self.value(item, depth + 1);
            if index + 1 < count {
                self.text += &self.separators[0];
            } else {
                self.new_line(depth);
            }
        }
        self.text.push(close);
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text += &format!("\n{}", indent.repeat(depth));
        }
    }

    fn string(&mut self, text: &str) {
        for character in Value::from(text).to_string().chars() {
            // An escaped mark would stay in the prompt, where it could no longer be taken out.
            if !self.ascii_only || character <= '~' || mask::is_mark(character) {
                self.text.push(character);
            } else {
                self.text.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
        }
    }
}
