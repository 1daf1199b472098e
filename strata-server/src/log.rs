//! A line for each request, which never holds any of its text.

use std::io;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant, SystemTime};

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use strata_runtime::{Finish, FinishReason, Progress};

use crate::app::App;
use crate::error::Failure;
use crate::lock;

/// Lines beyond these are dropped while nobody reads the log.
const MAX_WAITING_LINES: usize = 1024;
const FLUSH_TIME_LIMIT: Duration = Duration::from_secs(1);
/// nginx's status for a client that left before the response began.
const HUNG_UP: u16 = 499;

/// Writes through `tracing` on a thread of its own, since a full pipe or a paused terminal blocks its writer.
pub(crate) struct Log(mpsc::SyncSender<Box<dyn FnOnce() + Send>>);

impl Log {
    pub fn start() -> io::Result<Self> {
        let (sender, writes) = mpsc::sync_channel(MAX_WAITING_LINES);
        let log = Self(sender);
        std::thread::Builder::new().name("strata-log".into()).spawn(|| writes.into_iter().for_each(|write| write()))?;
        Ok(log)
    }

    pub fn info(&self, line: String) {
        self.0.try_send(Box::new(move || tracing::info!("{line}"))).ok();
    }

    fn debug(&self, line: String) {
        self.0.try_send(Box::new(move || tracing::debug!("{line}"))).ok();
    }

    pub fn flush(&self) {
        let (written, all_written) = mpsc::channel::<()>();
        self.0.try_send(Box::new(|| drop(written))).ok();
        all_written.recv_timeout(FLUSH_TIME_LIMIT).ok();
    }
}

/// What is known of one request. Its line is written, and its error counted, when the last holder drops it.
pub(crate) struct Entry {
    app: Arc<App>,
    route: String,
    /// Monitors and the chat page ask for these all day.
    is_routine: bool,
    began: Instant,
    outcome: Mutex<Outcome>,
}

#[derive(Default)]
struct Outcome {
    status: Option<StatusCode>,
    /// Of each generation: its tokens, and how it ended.
    replies: Vec<String>,
    failure: Option<Failure>,
}

pub(crate) async fn record(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let (method, path) = (request.method(), request.uri().path());
    // A stored response's id is the key to its text.
    let shown = path.split_once("/resp_").map_or_else(|| path.into(), |(route, _)| format!("{route}/{{id}}"));
    let entry = Arc::new(Entry {
        app,
        route: format!("{method:.16} {:.80}", shown.escape_default().to_string(), method = method.as_str()),
        is_routine: method != Method::POST && !path.starts_with("/v1/"),
        began: Instant::now(),
        outcome: Mutex::default(),
    });
    request.extensions_mut().insert(entry.clone());
    let mut response = next.run(request).await;
    lock(&entry.outcome).status = Some(response.status());
    if let Some(failure) = response.extensions_mut().remove() {
        entry.failed(failure);
    }
    response
}

impl Entry {
    pub fn finished(&self, finish: &Finish) {
        let usage = finish.usage;
        let reason = match finish.reason {
            FinishReason::StopString(_) => "stop string",
            FinishReason::ToolCalls => "tool calls",
            FinishReason::Length => "length",
            _ => "stop",
        };
        lock(&self.outcome).replies.push(format!(
            "cached {}, read {} at {:.0} tokens/s, wrote {} at {:.1} tokens/s: {reason}",
            usage.cached_tokens,
            usage.prompt_tokens - usage.cached_tokens,
            finish.prompt_rate(),
            usage.output_tokens,
            finish.generation_rate(),
        ));
    }

    /// A generation has been dropped before its end.
    pub fn cut_short(&self, progress: Progress, written: usize) {
        let Progress { cached, read, total } = progress;
        let mut outcome = lock(&self.outcome);
        let reason = if outcome.failure.is_some() { "failed" } else { "the client hung up or stopped reading" };
        let (read, to_read) = (read - cached, total - cached);
        outcome.replies.push(format!("cached {cached}, read {read} of {to_read}, wrote {written}: {reason}"));
    }

    pub fn failed(&self, failure: Failure) {
        lock(&self.outcome).failure = Some(failure);
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Outcome { status, replies, failure } = std::mem::take(&mut *lock(&self.outcome));
        let (time, seconds) =
            (humantime::format_rfc3339_seconds(SystemTime::now()), self.began.elapsed().as_secs_f64());
        let status = status.map_or(HUNG_UP, |status| status.as_u16());
        let mut pieces = vec![format!("{time} {} {status} in {seconds:.2} s", self.route)];
        pieces.extend(replies);
        if let Some(Failure { status, cause }) = &failure {
            self.app.metrics.count_error(*status);
            pieces.push(cause.replace(char::is_control, " "));
        }
        let line = pieces.join("; ");
        if self.is_routine && failure.is_none() { self.app.log.debug(line) } else { self.app.log.info(line) }
    }
}
