//! The content of a message or of a tool's result, from blocks in any protocol's spelling.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use serde_json::Value;
use strata_model::{Message, Part, Role};

use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::fit::note;

const NOT_FETCHED: &str = "the server fetches nothing, so it must be sent as base64 data";
const NOT_READABLE: &str = "only text and pictures can be read";
const NOT_CONVERTED: &str =
    "only text and pictures can be read, so extract its text first, as pdftotext does for a PDF";
/// A block of an unknown type is shown as JSON up to this size. A larger one is likely to be a file.
const MAX_UNKNOWN_BYTES: usize = 16 << 10;
/// The parts of another provider's traces that mean nothing to a model.
const OPAQUE_FIELDS: [&str; 7] =
    ["id", "status", "signature", "cache_control", "encrypted_content", "encrypted_index", "fingerprint"];

#[derive(Default)]
pub(super) struct Content {
    pub parts: Vec<Part>,
    /// The error for the first block that a note stands for, should the message be one that can be refused.
    pub refusal: Option<ApiError>,
}

impl Content {
    /// Reads content that is absent, a string, a block or a list of those.
    pub fn read(field: &Field) -> Result<Self> {
        let mut content = Self::default();
        field.one_or_many().iter().try_for_each(|block| content.add(block))?;
        Ok(content)
    }

    /// As [`Self::read`], but a tool may also have returned any JSON value.
    pub fn read_result(field: &Field) -> Result<Self> {
        let is_block = |block: &Field| block.value.is_string() || !block.kind().is_empty();
        match field.value {
            Value::Object(_) if !matches!(field.kind(), "text" | "input_text") => Ok(field.value.to_string().into()),
            _ if field.one_or_many().iter().all(is_block) => Self::read(field),
            other => Ok(other.to_string().into()),
        }
    }

    pub fn text(self) -> String {
        Message::with_parts(Role::User, self.parts).text()
    }

    pub fn add(&mut self, block: &Field) -> Result<()> {
        let source = block.at("source");
        match block.kind() {
            "" if block.value.is_string() => self.add_text(block.text()),
            "" if !block.value.is_object() => return Err(block.error("expected a string or content blocks")),
            "" if block.at("image_url").is_present() => {
                self.add_picture(&block.any_of(&["image_url.url", "image_url"]))
            }
            "" | "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                self.add_text(block.at("text").required()?);
            }
            "refusal" => self.add_text(block.at("refusal").required()?),
            "tool_reference" => self.add_text(block.at("tool_name").required()?),
            "image" | "image_url" | "input_image" => {
                self.add_picture(&block.any_of(&[
                    "image_url.url",
                    "image_url",
                    "source.data",
                    "source.url",
                    "image",
                    "data",
                ]));
            }
            "document" | "search_result" => {
                self.add_heading(block);
                match source.kind() {
                    "text" => self.add_text(source.at("data").required()?),
                    "base64" => self.add_file(&source.at("data"), source.at("media_type").text()),
                    "" | "content" => {
                        block
                            .any_of(&["content", "source.content"])
                            .one_or_many()
                            .iter()
                            .try_for_each(|inner| self.add(inner))?;
                    }
                    _ => self.leave_out(&source, "A document", NOT_FETCHED),
                }
            }
            "file" | "input_file" => {
                let file = block.at("file").or(block.clone());
                self.add_heading(&file);
                self.add_file(&file.at("file_data"), "");
            }
            // Codex expects OpenAI to encrypt what one agent tells another, and passes on whatever the model wrote.
            "encrypted_content" => self.add_text(block.at("encrypted_content").required()?),
            kind if kind.contains("audio") || kind.contains("video") => {
                self.leave_out(&block.at("type"), "A recording", NOT_READABLE);
            }
            _ => match trace(block.value) {
                trace if trace.len() > MAX_UNKNOWN_BYTES => {
                    self.leave_out(&block.at("type"), "An attachment", NOT_READABLE)
                }
                trace => {
                    self.refusal.get_or_insert_with(|| block.at("type").error(NOT_READABLE));
                    self.add_text(&trace);
                }
            },
        }
        Ok(())
    }

    /// Templates join texts with nothing between them, which would make one number of two.
    pub fn add_text(&mut self, text: &str) {
        match self.parts.last_mut() {
            Some(Part::Text(last)) => {
                let are_apart = |before: &str, after: &str| {
                    before.chars().next_back().is_none_or(char::is_whitespace)
                        || after.chars().next().is_none_or(char::is_whitespace)
                };
                last.push_str(if are_apart(last, text) { "" } else { "\n" });
                last.push_str(text);
            }
            _ => self.parts.push(Part::Text(text.into())),
        }
    }

    fn add_heading(&mut self, document: &Field) {
        for (label, key) in [("Title", "title"), ("File", "filename"), ("Source", "source"), ("Context", "context")] {
            let text = document.at(key).text();
            if !text.is_empty() {
                self.add_text(&format!("{}{label}: {text}\n", if self.ends_line() { "" } else { "\n" }));
            }
        }
    }

    fn ends_line(&self) -> bool {
        !matches!(self.parts.last(), Some(Part::Text(text)) if !text.ends_with('\n'))
    }

    fn add_picture(&mut self, data: &Field) {
        match inline_file(data.text()) {
            Ok((_, file)) => self.parts.push(Part::Picture(file.into())),
            Err(reason) => self.leave_out(data, "A picture", reason),
        }
    }

    fn add_file(&mut self, data: &Field, media_type: &str) {
        let (own_type, file) = match inline_file(data.text()) {
            Ok(inline) => inline,
            Err(reason) => return self.leave_out(data, "A file", reason),
        };
        let is = |kind: &str| media_type.starts_with(kind) || own_type.starts_with(kind);
        // A PDF or an SVG can be valid UTF-8, and only the second means something as text.
        match str::from_utf8(&file) {
            _ if is("application/pdf") || file.starts_with(b"%PDF-") => self.leave_out(data, "A PDF", NOT_CONVERTED),
            Ok(text) if !text.contains('\0') => self.add_text(text.trim_start_matches('\u{feff}')),
            _ if is("image/") => self.parts.push(Part::Picture(file.into())),
            _ => self.leave_out(data, "A file", NOT_CONVERTED),
        }
    }

    fn leave_out(&mut self, field: &Field, what: &str, reason: &str) {
        self.refusal.get_or_insert_with(|| field.error(reason));
        self.add_text(&note(what, reason));
    }
}

impl From<String> for Content {
    fn from(text: String) -> Self {
        Self { parts: vec![Part::Text(text)], refusal: None }
    }
}

/// The media type, if it is given, and the bytes of a data URL or of bare base64.
fn inline_file(text: &str) -> std::result::Result<(&str, Vec<u8>), &'static str> {
    let (media_type, digits) = match text.strip_prefix("data:") {
        Some(url) => url.split_once(";base64,").ok_or(NOT_FETCHED)?,
        None if text.is_empty() || text.contains([':', '.']) => return Err(NOT_FETCHED),
        None => ("", text),
    };
    let standard = |digit| match digit {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    };
    let digits: Vec<u8> = digits.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(standard).collect();
    Ok((media_type, STANDARD_PAD_INDIFFERENT.decode(digits).map_err(|_| "its data is not valid base64")?))
}

/// What another provider's own tool did or found, as text for the model.
pub(super) fn trace(block: &Value) -> String {
    fn legible(value: &Value) -> Value {
        match value {
            Value::Object(fields) => {
                let is_binary = |key: &str| match key {
                    "data" => value["type"] == "base64",
                    "result" => value["type"] == "image_generation_call",
                    _ => fields[key].as_str().is_some_and(|text| text.starts_with("data:")),
                };
                let kept = fields.iter().filter(|(key, _)| !OPAQUE_FIELDS.contains(&key.as_str()) && !is_binary(key));
                kept.map(|(key, value)| (key.clone(), legible(value))).collect()
            }
            Value::Array(items) => items.iter().map(legible).collect(),
            other => other.clone(),
        }
    }
    legible(block).to_string()
}
