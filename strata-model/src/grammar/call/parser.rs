//! Turns the inside of one call into JSON arguments while it streams.
//!
//! Values are not escaped, so a closing tag ends one only if a new parameter or the end of the call follows it.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::Value;

use super::value::OpenValue;
use super::{FUNCTION, FUNCTION_END, MAX_GAP, MAX_NAME_BYTES, MAX_TRACKED_KEYS, PARAMETER, PARAMETER_END, Parameters};
use crate::grammar::schema::{Branch, Kinds};
use crate::{Delta, Tool};

/// How Qwen's Coder models sometimes open a parameter when no grammar holds them.
const NAMED_PARAMETER: &str = "<parameter name=";

/// The text has turned out not to be a call.
pub(crate) struct NotACall;

pub(crate) struct CallParser {
    tools: Arc<[Tool]>,
    /// Whether the text may as well be a quotation, so that only a tidy call of a declared tool counts.
    is_doubtful: bool,
    /// Present once the function is named.
    arguments: Option<Arguments>,
    value: Option<OpenValue>,
    /// Whether the one newline after a parameter's tag may still come.
    at_value_start: bool,
    /// Whether the open value began on the line of its tag, which no grammar allows.
    is_inline: bool,
    /// Text that has not been placed yet.
    unread: String,
}

/// What the parameters so far say about those to come.
struct Arguments {
    parameters: Parameters,
    /// For each shape, whether the call may still have it.
    is_possible: Vec<bool>,
    keys: HashSet<String>,
    /// Whether the open value repeats a key, and is left out.
    is_repeated: bool,
}

/// How some text compares with a tag.
enum Match<T> {
    Whole(T),
    /// More text is needed to tell.
    Partial,
    No,
}

impl CallParser {
    pub(crate) fn new(tools: Arc<[Tool]>, is_doubtful: bool) -> Self {
        Self {
            tools,
            is_doubtful,
            arguments: None,
            value: None,
            at_value_start: false,
            is_inline: false,
            unread: String::new(),
        }
    }

    pub(crate) fn is_named(&self) -> bool {
        self.arguments.is_some()
    }

    pub(crate) fn push(&mut self, text: &str) -> Result<Vec<Delta>, NotACall> {
        self.unread.push_str(text);
        let mut deltas = Vec::new();
        if self.arguments.is_none() {
            let (name, rest) = match named_tag(skip_gap(&self.unread), FUNCTION) {
                Match::Whole(found) => found,
                Match::Partial => return Ok(deltas),
                Match::No => return Err(NotACall),
            };
            // A grammar takes over a doubtful call after this first line, so it must be spelt as the grammar expects.
            match tag(skip_gap(&self.unread), &format!("{FUNCTION}{name}>\n")) {
                Match::Partial if self.is_doubtful => return Ok(deltas),
                Match::No if self.is_doubtful => return Err(NotACall),
                _ => {}
            }
            let unknown = Tool { parameters: true.into(), ..Tool::default() };
            let tool = self.tools.iter().find(|tool| tool.name == name);
            let tool = tool.or((!self.is_doubtful).then_some(&unknown)).ok_or(NotACall)?;
            deltas.push(Delta::CallStart { name: name.into() });
            (self.arguments, self.unread) = (Some(Arguments::new(tool)), rest.into());
        }
        let mut json = String::new();
        while let Some(key) = self.read_to_next_parameter(&mut json)? {
            if let Some(arguments) = &mut self.arguments {
                (self.value, self.at_value_start) = (Some(arguments.open(key, &mut json)), true);
            }
        }
        deltas.push(Delta::CallArguments(json));
        Ok(deltas)
    }

    /// Ends the call, unless the text so far stops in the middle of it. One missing closing tag is forgiven.
    pub(crate) fn close(&mut self) -> Option<Vec<Delta>> {
        let tags: Vec<_> = self.unread.split_inclusive('>').map(str::trim).filter(|tag| !tag.is_empty()).collect();
        let is_whole = matches!(tags[..], [PARAMETER_END, FUNCTION_END] | [PARAMETER_END | FUNCTION_END]);
        let arguments = self.arguments.as_mut().filter(|_| is_whole)?;
        let json = self.value.take().map_or("{".into(), |value| arguments.finish(&value)) + "}";
        Some(vec![Delta::CallArguments(json), Delta::CallEnd])
    }

    /// Moves all text that is surely part of the open value into `json`. Returns the next key once its tag is whole.
    fn read_to_next_parameter(&mut self, json: &mut String) -> Result<Option<String>, NotACall> {
        let mut unread = &self.unread[..];
        if self.at_value_start && !unread.is_empty() {
            (self.at_value_start, self.is_inline) = (false, !unread.starts_with('\n'));
            unread = unread.strip_prefix('\n').unwrap_or(unread);
        }
        let boundary = unread.match_indices(['\n', '<']).find_map(|(at, _)| match self.boundary(&unread[at..]) {
            Match::Whole((key, rest)) => Some((at, Some(key.to_owned()), rest)),
            Match::Partial => Some((at, None, &unread[at..])),
            Match::No => None,
        });
        let (end, key, rest) = boundary.unwrap_or((unread.len(), None, ""));
        match (&mut self.value, &mut self.arguments) {
            _ if self.is_doubtful && unread[..end].contains("</parameter>\n</function>") => return Err(NotACall),
            (Some(value), Some(arguments)) => {
                json.extend(Some(value.push(&unread[..end])).filter(|_| !arguments.is_repeated));
                json.extend(key.is_some().then(|| arguments.finish(value)));
            }
            _ if self.is_doubtful && end > 0 => return Err(NotACall),
            _ => {}
        }
        self.unread = rest.into();
        Ok(key)
    }

    /// Whether `text` starts with what lies between two values. The tags that end a call stay `Partial` until
    /// [`Self::close`], since only the token after them tells them from a quotation.
    fn boundary<'a>(&self, whole: &'a str) -> Match<(&'a str, &'a str)> {
        let mut text = whole.strip_prefix('\n').unwrap_or(whole);
        let mut is_closed = self.value.is_none();
        match tag(text, PARAMETER_END) {
            // On one line the two tags may be inside a string of JSON.
            Match::Whole(rest) => {
                (text, is_closed) = (skip_gap(rest), is_closed || self.is_inline || rest.starts_with('\n'))
            }
            Match::Partial => return Match::Partial,
            Match::No => {}
        }
        match tag(text, FUNCTION_END) {
            Match::Whole(rest) if skip_gap(rest).is_empty() => return Match::Partial,
            Match::Partial => return Match::Partial,
            _ => {}
        }
        // Anywhere but on lines of their own, these tags are more likely to be XML in a value.
        let is_tidy = self.value.is_none() || whole.starts_with("\n</parameter>\n<");
        let found = match named_tag(text, PARAMETER) {
            Match::No if is_tidy && !self.is_doubtful => match named_tag(text, NAMED_PARAMETER) {
                Match::Whole((key, rest)) => Match::Whole((key.trim_matches(['"', '\'']), rest)),
                other => other,
            },
            found => found,
        };
        match (found, &self.arguments) {
            (Match::Whole((key, _)), Some(arguments)) if arguments.is_quoted(key) => Match::No,
            (found, _) if is_closed => found,
            _ => Match::No,
        }
    }
}

impl Arguments {
    fn new(tool: &Tool) -> Self {
        let parameters = Parameters::of(tool);
        let is_possible = vec![true; parameters.shapes().len()];
        Self { parameters, is_possible, keys: HashSet::new(), is_repeated: false }
    }

    /// Whether a tag with this key is a quotation: it repeats a key that the grammar allows only once.
    fn is_quoted(&self, key: &str) -> bool {
        self.keys.contains(key) && {
            let declared: HashSet<_> = self.parameters.shapes().iter().flat_map(Branch::declared).collect();
            declared.contains(key) && declared.len() <= MAX_TRACKED_KEYS
        }
    }

    fn open(&mut self, key: String, json: &mut String) -> OpenValue {
        let opening = if self.keys.is_empty() { '{' } else { ',' };
        self.is_repeated = !self.keys.insert(key.clone());
        json.extend((!self.is_repeated).then(|| format!("{opening}{}:", Value::from(key.as_str()))));
        let shapes = self.parameters.shapes().into_iter().zip(&self.is_possible).filter(|(_, possible)| **possible);
        let values = Vec::from_iter(shapes.flat_map(|(shape, _)| self.parameters.values(&shape, &key)));
        // OpenAPI's `nullable` means nothing to a validator, so a grammar does not offer it, but a model may use it.
        let nullable = values.iter().any(|value| value.each("nullable").any(|flag| *flag == true));
        let kinds = values.iter().map(Branch::kinds).chain(nullable.then_some(Kinds::NULL)).collect();
        OpenValue::new(key, if values.is_empty() { Kinds::ALL } else { kinds })
    }

    /// The rest of a value's JSON. Rules out the shapes that have no such key, or list other strings for it.
    fn finish(&mut self, value: &OpenValue) -> String {
        if self.is_repeated {
            return String::new();
        }
        let may_be = |listed: &&Value| listed.as_str().is_none_or(|text| text == value.text);
        let allows = |branch: &Branch| branch.listed().is_none_or(|listed| listed.iter().any(may_be));
        let shapes = self.parameters.shapes().into_iter().zip(&self.is_possible);
        let fits = shapes.map(|(shape, &was)| was && self.parameters.values(&shape, &value.key).iter().any(allows));
        let fits = Vec::from_iter(fits);
        if fits.contains(&true) {
            self.is_possible = fits;
        }
        value.finish()
    }
}

/// `text` after the white space that may lie between two tags.
fn skip_gap(text: &str) -> &str {
    &text[text.bytes().take(MAX_GAP).take_while(u8::is_ascii_whitespace).count()..]
}

/// Matches `tag` at the start of `text`, giving what follows.
fn tag<'a>(text: &'a str, tag: &str) -> Match<&'a str> {
    match text.strip_prefix(tag) {
        Some(rest) => Match::Whole(rest),
        None if tag.starts_with(text) => Match::Partial,
        None => Match::No,
    }
}

/// Matches `opening`, a name and `>`, giving the name and what follows.
fn named_tag<'a>(text: &'a str, opening: &str) -> Match<(&'a str, &'a str)> {
    let rest = match tag(text, opening) {
        Match::Whole(rest) => rest,
        Match::Partial => return Match::Partial,
        Match::No => return Match::No,
    };
    let (name, after) = rest.split_at(rest.find(['>', '\n']).unwrap_or(rest.len()));
    match after.strip_prefix('>') {
        _ if name.len() > MAX_NAME_BYTES => Match::No,
        Some(after) if !name.trim().is_empty() => Match::Whole((name.trim(), after)),
        None if after.is_empty() => Match::Partial,
        _ => Match::No,
    }
}
