//! The RAM that requests take outside the device, from the first byte of a body to the last of the reply.
//!
//! Costs are estimates from above. Three quarters of the budget are for what requests hold, and one that finds them
//! spent is refused, since those that wait would hold memory too. The rest is for tokenising, which is brief, so
//! requests wait for it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::TryStreamExt;
use serde_json::Value;
use strata_runtime::{Input, Request};

use crate::app::App;
use crate::connections::BUFFER_BYTES;
use crate::error::{ApiError, Result};
use crate::lock;

/// A byte of JSON is held as it came, parsed, in the conversation and in the template's variables.
pub(crate) const BODY_COPIES: usize = 4;
/// What those copies take for each value, and more for each object. Measured: 240, and 1,500 for an object of one field.
const VALUE_BYTES: usize = 256;
const OBJECT_BYTES: usize = 1280;
/// What a schema takes for each of its objects once it is compiled, up to the most that a grammar may have.
const SUBSCHEMA_BYTES: usize = 12 << 10;
const MAX_SUBSCHEMAS: usize = 5000;
/// Measured: 14 for prose, and 54 for one endless word.
const TOKENISING_BYTES_PER_BYTE: usize = 64;
/// Shorter texts never wait for their turn, as the number of workers bounds them.
const BRIEF_TEXT_BYTES: usize = 16 << 10;

pub(crate) struct Budget {
    holding_limit: usize,
    held: Arc<AtomicUsize>,
    tokenising_limit: usize,
    tokenising: Mutex<usize>,
    tokenised: Condvar,
}

/// One request's part of the budget, which returns when this is dropped.
pub(crate) struct Charge {
    limit: usize,
    held: Arc<AtomicUsize>,
    bytes: AtomicUsize,
}

/// Room to tokenise one text.
pub(crate) struct Turn<'a>(&'a Budget, usize);

impl Budget {
    pub fn new(bytes: usize) -> Self {
        let (holding_limit, tokenising_limit) = (bytes - bytes / 4, bytes / 4);
        Self { holding_limit, held: Arc::default(), tokenising_limit, tokenising: 0.into(), tokenised: Condvar::new() }
    }

    pub fn used(&self) -> usize {
        self.held.load(Ordering::Relaxed) + *lock(&self.tokenising)
    }

    pub fn open(&self) -> Charge {
        Charge { limit: self.holding_limit, held: self.held.clone(), bytes: 0.into() }
    }

    /// Blocks until there is room. A text that needs more than all of it is tokenised alone.
    pub fn tokenise(&self, text_bytes: usize) -> Turn<'_> {
        let bytes = if text_bytes <= BRIEF_TEXT_BYTES { 0 } else { text_bytes * TOKENISING_BYTES_PER_BYTE };
        let bytes = bytes.min(self.tokenising_limit);
        let room = self.tokenised.wait_while(lock(&self.tokenising), |used| *used + bytes > self.tokenising_limit);
        *room.unwrap_or_else(PoisonError::into_inner) += bytes;
        Turn(self, bytes)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *lock(&self.0.tokenising) -= self.1;
        self.0.tokenised.notify_all();
    }
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Takes more, if there is room. The last eighth is kept for small requests, so that large ones shut nobody out.
    pub fn grow(&self, bytes: usize) -> Result<()> {
        let (own, limit_for_large) = (self.bytes() + bytes, self.limit - self.limit / 8);
        if own > limit_for_large {
            let reason = format!(
                "the request needs more than the {} MiB of RAM that one may take: send less, or raise --request-ram",
                limit_for_large >> 20
            );
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, reason));
        }
        let limit = if own > self.limit / 256 { limit_for_large } else { self.limit };
        let take = |held| Some(held + bytes).filter(|&sum| sum <= limit);
        self.held.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).map_err(|_| {
            let reason =
                "other requests hold all the RAM that is set aside for them: try again, or raise --request-ram";
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, reason)
        })?;
        self.bytes.store(own, Ordering::Relaxed);
        Ok(())
    }

    /// Records what a running request holds now. Any excess keeps new requests out.
    pub fn set(&self, bytes: usize) {
        let before = self.bytes.swap(bytes, Ordering::Relaxed);
        self.held.fetch_add(bytes.wrapping_sub(before), Ordering::Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

/// Bytes of a response that count until the client has taken them.
struct Unsent {
    bytes: Bytes,
    _charge: Charge,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// A request's own charge ends with its handler, but a client that does not read keeps the response in memory.
pub(crate) async fn count_unsent(State(app): State<Arc<App>>, response: Response) -> Response {
    let count = move |bytes: Bytes| {
        if bytes.len() <= BUFFER_BYTES {
            return bytes;
        }
        let charge = app.budget.open();
        charge.set(bytes.len());
        Bytes::from_owner(Unsent { bytes, _charge: charge })
    };
    let (head, body) = response.into_parts();
    let body = match body.size_hint().exact() {
        Some(_) => {
            count(axum::body::to_bytes(body, usize::MAX).await.expect("a body of known size is in memory")).into()
        }
        None => Body::from_stream(body.into_data_stream().map_ok(count)),
    };
    Response::from_parts(head, body)
}

/// What the values in a JSON text take once they are parsed, besides their text. `[0,0,…` takes over 100 times its size.
pub(crate) fn structure_bytes(json: &[u8]) -> usize {
    let (mut total, mut in_string, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => drop(bytes.next()),
            _ if in_string => {}
            b',' => total += VALUE_BYTES,
            b'[' => total += 3 * VALUE_BYTES,
            b'{' => total += OBJECT_BYTES,
            _ => {}
        }
    }
    total
}

/// What the grammars of a request's answer and tools take, while they are compiled and while it runs.
pub(crate) fn grammar_bytes(request: &Request) -> usize {
    fn objects(value: &Value) -> usize {
        match value {
            Value::Object(fields) => 1 + fields.values().map(objects).sum::<usize>(),
            Value::Array(items) => items.iter().map(objects).sum(),
            _ => 0,
        }
    }
    let of_tools = match &request.input {
        Input::Chat(chat) => chat.tools.iter().map(|tool| objects(&tool.parameters)).sum(),
        _ => 0,
    };
    SUBSCHEMA_BYTES
        * (of_tools.min(MAX_SUBSCHEMAS) + request.json_schema.as_ref().map_or(0, objects).min(MAX_SUBSCHEMAS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn punctuation_in_strings_costs_nothing() {
        assert_eq!(structure_bytes(br#"{"a,{": "\",[\\", "b": 1}"#), OBJECT_BYTES + VALUE_BYTES);
    }

    #[test]
    fn large_requests_leave_room_for_small_ones() {
        let budget = Budget::new(4096);
        let status = |result: Result<()>| result.map_err(|error| error.status.as_u16());
        let (large, other) = (budget.open(), budget.open());
        assert_eq!([2689, 2688].map(|bytes| status(large.grow(bytes))), [Err(413), Ok(())]);
        assert_eq!([13, 12].map(|bytes| status(other.grow(bytes))), [Err(429), Ok(())]);
        drop(large);
        assert_eq!(budget.used(), 12);
    }
}
