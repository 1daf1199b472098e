//! Reads a JSON body within limits, and its fields with errors that name them.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::Value;

use crate::app::App;
use crate::error::{ApiError, Result};

const MAX_BODY_BYTES: usize = 32 << 20;
const UPLOAD_TIME_LIMIT: Duration = Duration::from_secs(120);

/// Receives the body and hands it to `work` on a thread that may block, as tokenising and loading do.
pub(crate) async fn with_body<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    work: impl FnOnce(&App, Field) -> Result<T> + Send + 'static,
) -> Result<T> {
    let received = tokio::time::timeout(UPLOAD_TIME_LIMIT, receive(request)).await;
    let bytes =
        received.map_err(|_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive"))??;
    let shared = app.clone();
    let done = app.workers.run(move || work(&shared, Field { value: &parse(bytes)?, path: String::new() })).await;
    done.ok_or_else(|| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the server failed while reading the request"))?
}

async fn receive(request: Request) -> Result<Vec<u8>> {
    let mut chunks = request.into_body().into_data_stream();
    let (mut bytes, mut length) = (Vec::new(), 0);
    // A moderate excess is read and dropped: most clients see an early answer only as a broken pipe.
    while length <= 8 * MAX_BODY_BYTES
        && let Some(chunk) = chunks.next().await
    {
        let chunk = chunk.map_err(ApiError::invalid)?;
        length += chunk.len();
        if length <= MAX_BODY_BYTES {
            bytes.extend_from_slice(&chunk);
        }
    }
    if length > MAX_BODY_BYTES {
        let reason = format!("the body is larger than {} MiB", MAX_BODY_BYTES >> 20);
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, reason));
    }
    Ok(bytes)
}

/// serde_json refuses to nest deeper than 128.
fn parse(mut bytes: Vec<u8>) -> Result<Value> {
    let parsed = serde_json::from_slice::<Value>(&bytes).or_else(|_| {
        replace_lone_surrogates(&mut bytes);
        serde_json::from_slice(&bytes)
    });
    let value = parsed.map_err(|error| ApiError::invalid(format!("the body is not valid JSON: {error}")))?;
    if value.is_object() { Ok(value) } else { Err(ApiError::invalid("the body must be a JSON object")) }
}

/// JavaScript agents cut long tool output in the middle of an emoji, and then send that half with every later request.
fn replace_lone_surrogates(json: &mut [u8]) {
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while at < json.len() {
        at += match unit(json, at) {
            Some(0xD800..0xDC00) if matches!(unit(json, at + 6), Some(0xDC00..0xE000)) => 12,
            Some(0xD800..0xE000) => {
                json[at..at + 6].copy_from_slice(b"\\ufffd");
                6
            }
            _ if json[at] == b'\\' => 2,
            _ => 1,
        };
    }
}

/// A place in a request's body. A missing field and a null are the same, and fields that nobody asks for are ignored.
#[derive(Clone)]
pub(crate) struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn at(&self, key: &str) -> Self {
        let path = if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) };
        Self { value: &self.value[key], path }
    }

    /// This field if it is present, and otherwise the other.
    pub fn or(self, other: Self) -> Self {
        if self.value.is_null() && !other.value.is_null() { other } else { self }
    }

    pub fn optional<T: Deserialize<'a>>(&self) -> Result<Option<T>> {
        Option::deserialize(self.value).map_err(|error| self.error(error))
    }

    pub fn required<T: Deserialize<'a>>(&self) -> Result<T> {
        self.optional()?.ok_or_else(|| self.error("this field is required"))
    }

    pub fn or_default<T: Deserialize<'a> + Default>(&self) -> Result<T> {
        Ok(self.optional()?.unwrap_or_default())
    }

    /// The `type` of an object, or "" if it has none.
    pub fn kind(&self) -> &'a str {
        self.value["type"].as_str().unwrap_or_default()
    }

    /// The elements of an optional list.
    pub fn items(&self) -> Result<impl Iterator<Item = Self> + use<'a>> {
        let items = match self.value {
            Value::Null => &[][..],
            Value::Array(items) => items,
            _ => return Err(self.error("expected a list")),
        };
        let path = self.path.clone();
        Ok(items.iter().enumerate().map(move |(index, value)| Self { value, path: format!("{path}[{index}]") }))
    }

    /// Refuses a field that asks for what the server does not do, where ignoring it would give a wrong answer.
    pub fn refuse(&self, harmless: impl Into<Value>, reason: &str) -> Result<()> {
        if self.value.is_null() || *self.value == harmless.into() { Ok(()) } else { Err(self.error(reason)) }
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> ApiError {
        ApiError::in_field(&self.path, problem)
    }
}
