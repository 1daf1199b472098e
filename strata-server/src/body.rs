//! Receives a JSON body within the limits of size, time and memory.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use crate::allocator;
use crate::app::App;
use crate::budget::{BODY_COPIES, Charge, structure_bytes};
use crate::error::{ApiError, Result};
use crate::field::Field;

const MAX_BODY_BYTES: usize = 32 << 20;
const UPLOAD_TIME_LIMIT: Duration = Duration::from_secs(120);
/// After a request that was charged more than this, the memory that it freed goes back to the system.
const LARGE_REQUEST_BYTES: usize = 4 << 20;

/// A request whose body has arrived.
pub(crate) struct Incoming<'a> {
    pub app: &'a Arc<App>,
    pub body: Field<'a>,
    pub charge: &'a Arc<Charge>,
}

/// Receives the body and hands it to `work` on a thread that may block, as tokenising and loading do.
pub(crate) async fn with_body<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    work: impl FnOnce(&Incoming) -> Result<T> + Send + 'static,
) -> Result<T> {
    let charge = Arc::new(app.budget.open());
    let bytes = receive(request, &charge, app.options.client_timeout).await?;
    let shared = app.clone();
    let done = app.workers.run(move || {
        charge.grow(structure_bytes(&bytes))?;
        let is_large = charge.bytes() > LARGE_REQUEST_BYTES;
        let result = parse(bytes)
            .and_then(|body| work(&Incoming { app: &shared, body: Field::new(&body, ""), charge: &charge }));
        if is_large {
            allocator::release();
        }
        result
    });
    let failed = || ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the server failed while reading the request");
    done.await.ok_or_else(failed)?
}

async fn receive(request: Request, charge: &Charge, longest_pause: Duration) -> Result<Vec<u8>> {
    let mut received = match request.headers().get(header::CONTENT_ENCODING) {
        Some(encoding) if encoding != "identity" => {
            Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the body must be sent without compression"))
        }
        _ => Ok(Vec::new()),
    };
    let mut chunks = request.into_body().into_data_stream();
    let (deadline, mut length) = (Instant::now() + UPLOAD_TIME_LIMIT, 0);
    // The rest of a refused body is read and dropped: most clients see an early answer only as a broken pipe.
    while length <= 8 * MAX_BODY_BYTES {
        let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body took too long to arrive");
        let next = timeout_at(deadline.min(Instant::now() + longest_pause), chunks.next()).await.map_err(late)?;
        let Some(chunk) = next.transpose().map_err(ApiError::invalid)? else { break };
        length += chunk.len();
        if length > MAX_BODY_BYTES {
            let reason = format!("the body is larger than {} MiB", MAX_BODY_BYTES >> 20);
            received = Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, reason));
        }
        received = received.and_then(|mut bytes| {
            charge.grow(BODY_COPIES * chunk.len())?;
            bytes.extend_from_slice(&chunk);
            Ok(bytes)
        });
        if received.is_err() {
            charge.set(0);
        }
    }
    received
}

/// serde_json refuses to nest deeper than 128. Windows tools start files with a byte order mark.
fn parse(mut bytes: Vec<u8>) -> Result<Value> {
    let read = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes));
    let parsed = read(&bytes).or_else(|_| {
        replace_lone_surrogates(&mut bytes);
        read(&bytes)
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
