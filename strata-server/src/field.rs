//! Reads the fields of a request's body, with errors that name them.

use std::fmt::Display;

use serde::Deserialize;
use serde_json::Value;

use crate::error::{ApiError, Result};

/// A place in a request's body. A missing field and a null are the same.
#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn new(value: &'a Value, path: &str) -> Self {
        Self { value, path: path.into() }
    }

    /// The field at a key, or at several that are joined by dots.
    pub fn at(&self, keys: &str) -> Self {
        let path = if self.path.is_empty() { keys.into() } else { format!("{}.{keys}", self.path) };
        Self { value: keys.split('.').fold(self.value, |value, key| &value[key]), path }
    }

    /// The first of several spellings that is present, or else the first of all.
    pub fn any_of(&self, spellings: &[&str]) -> Self {
        spellings.iter().map(|keys| self.at(keys)).find(Self::is_present).unwrap_or_else(|| self.at(spellings[0]))
    }

    /// This field if it is present, and otherwise the other.
    pub fn or(self, other: Self) -> Self {
        if !self.is_present() && other.is_present() { other } else { self }
    }

    pub fn is_present(&self) -> bool {
        !self.value.is_null()
    }

    /// Whether it asks for nothing: it is absent, false, zero or empty.
    pub fn is_blank(&self) -> bool {
        match self.value {
            Value::Null | Value::Bool(false) => true,
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.values().all(Value::is_null),
            other => other == "" || other.as_f64() == Some(0.0),
        }
    }

    /// As other servers do, this takes `"0.7"` for a number, `40.0` for an integer, and `1` or `"true"` for true.
    pub fn optional<T: Deserialize<'a>>(&self) -> Result<Option<T>> {
        Option::deserialize(self.value).or_else(|error| {
            let respelt = respellings(self.value).into_iter().find_map(|value| Option::deserialize(value).ok());
            respelt.ok_or_else(|| self.error(error).logged_as(format!("`{}` has the wrong type", self.path)))
        })
    }

    pub fn required<T: Deserialize<'a>>(&self) -> Result<T> {
        self.optional()?.ok_or_else(|| self.error("this field is required"))
    }

    pub fn or_default<T: Deserialize<'a> + Default>(&self) -> Result<T> {
        Ok(self.optional()?.unwrap_or_default())
    }

    /// A count for which a negative number means no limit.
    pub fn limit(&self) -> Result<Option<usize>> {
        if matches!(self.optional::<i64>(), Ok(Some(-2 | -1))) { Ok(None) } else { self.optional() }
    }

    /// An optional list of token ids, which may be spelt as any other whole number.
    pub fn tokens(&self) -> Result<Vec<u32>> {
        self.or_default().or_else(|_| self.items()?.map(|token| token.required()).collect())
    }

    /// The text of a string, or "" for anything else.
    pub fn text(&self) -> &'a str {
        self.value.as_str().unwrap_or_default()
    }

    /// The `type` of an object, or "" if it has none.
    pub fn kind(&self) -> &'a str {
        self.value["type"].as_str().unwrap_or_default()
    }

    /// The elements of an optional list.
    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let items = match self.value {
            Value::Null => &[][..],
            Value::Object(fields) if fields.is_empty() => &[],
            Value::Array(items) => items,
            _ => return Err(self.error("expected a list")),
        };
        let path = self.path.clone();
        Ok(items.iter().enumerate().map(move |(index, value)| Self { value, path: format!("{path}[{index}]") }))
    }

    /// The elements of a list, or the field itself if it stands for a list of one.
    pub fn one_or_many(&self) -> Vec<Self> {
        self.items().map_or_else(|_| vec![self.clone()], Iterator::collect)
    }

    /// Refuses a field that asks for what the server does not do, where ignoring it would give a wrong answer.
    pub fn refuse(&self, harmless: impl Into<Value>, reason: &str) -> Result<()> {
        let harmless = harmless.into();
        let is_harmless = *self.value == harmless || respellings(self.value).contains(&harmless);
        if is_harmless || !self.is_present() { Ok(()) } else { Err(self.error(reason)) }
    }

    /// `problem` is logged, so it must not quote the request.
    pub fn error(&self, problem: impl Display) -> ApiError {
        ApiError::in_field(&self.path, problem)
    }
}

/// What else a value may have been meant as.
fn respellings(value: &Value) -> Vec<Value> {
    let scalar = match value {
        Value::String(text) if text.is_empty() => Value::Null,
        Value::String(text) if text.len() < 32 => {
            serde_json::from_str(&text.to_ascii_lowercase()).unwrap_or(text[..].into())
        }
        Value::Number(_) => value.clone(),
        // PHP and Lua cannot tell an empty object from an empty list.
        Value::Array(items) if items.is_empty() => Value::Null,
        Value::Object(fields) if fields.is_empty() => Value::Null,
        _ => return Vec::new(),
    };
    let whole = scalar.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64);
    let truth = whole.filter(|number| (0..=1).contains(number)).map(|number| Value::Bool(number == 1));
    [Some(scalar), whole.map(Value::from), truth].into_iter().flatten().collect()
}
