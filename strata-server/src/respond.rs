//! Runs one generation for any protocol, and sends it as server-sent events or as one JSON document.
//!
//! The response owns the generation. When a client hangs up the response is dropped, and that cancels its work.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Extension, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use serde_json::Value;
use strata_model::Delta;
use strata_runtime::{Event, Finish, FinishReason, Generation, Progress};

use crate::app::{App, unix_time};
use crate::body::{Incoming, with_body};
use crate::budget::Charge;
use crate::error::{ApiError, Dialect, Result};
use crate::fit::{fit, text_bytes};
use crate::log::Entry;
use crate::reply::{Reply, Step, unique_id};
use crate::slot::Lease;

/// What the engine holds for any request, and for each token of its prompt: mostly the index for looking up drafts.
const REQUEST_BYTES: usize = 256 << 10;
const PROMPT_TOKEN_BYTES: usize = 64;
/// A reply's text is held by the parser and in its blocks, and again when the whole is sent.
const REPLY_COPIES: usize = 8;
/// What one log probability takes as JSON, when the whole reply is sent.
const LOGPROB_BYTES: usize = 1024;
const MAX_WRITE_BYTES: usize = 64 << 10;

/// A wire format. A value of it is the state of one response.
pub(crate) trait Protocol: Sized + Send + 'static {
    const DIALECT: Dialect;
    /// Whether events are named after their `type`. A stream of unnamed events ends with `[DONE]`.
    const NAMES_EVENTS: bool;

    /// Translates a request's body.
    fn read(incoming: &Incoming) -> Result<(Self, strata_runtime::Request)>;

    /// The events that stream a step.
    fn events(&mut self, reply: &Reply, step: Step) -> Vec<Value>;

    /// The event that ends a stream which has failed.
    fn failure(&mut self, _reply: &Reply, error: &ApiError) -> Value {
        error.body(Self::DIALECT)
    }

    /// The response that is not streamed.
    fn whole(&mut self, reply: &Reply, finish: &Finish) -> Value;
}

/// Reads a request in a protocol's spelling, and fits it to the model, which this loads if it has to.
pub(crate) fn prepare<P: Protocol>(incoming: &Incoming) -> Result<(P, strata_runtime::Request, Lease)> {
    let (protocol, mut request) = P::read(incoming)?;
    let truncation = incoming.body.at("truncation");
    let truncates = match truncation.or_default()? {
        "auto" => true,
        "" | "disabled" => false,
        _ => return Err(truncation.error("expected auto or disabled")),
    };
    let lease = incoming.app.lease()?;
    fit(incoming.app, lease.engine(), &mut request, truncates)?;
    Ok((protocol, request, lease))
}

pub(crate) async fn generate<P: Protocol>(
    State(app): State<Arc<App>>,
    Extension(entry): Extension<Arc<Entry>>,
    request: Request,
) -> Response {
    let submitted = with_body(&app, request, |incoming| {
        let Incoming { app, body, charge } = incoming;
        let streamed = body.at("stream").or_default()?;
        let model = body.at("model").optional()?.filter(|name: &String| !name.is_empty());
        let includes_stop = body.at("include_stop_str_in_output").or_default()?;
        let (protocol, request, lease) = prepare::<P>(incoming)?;
        let turn = app.turn_to_tokenise(text_bytes(&request.input))?;
        let generation = lease.engine().submit(request)?;
        drop(turn);
        let prompt_tokens = generation.prompt_tokens();
        // The body and the template's variables go now, and the conversation stays for the prefix cache.
        let unprepared = charge.bytes();
        let held = unprepared / 2 + REQUEST_BYTES + PROMPT_TOKEN_BYTES * prompt_tokens;
        charge.grow(held.saturating_sub(unprepared))?;
        charge.set(held);
        let reply = Reply {
            id: unique_id(),
            model: model.unwrap_or_else(|| app.name.clone()),
            created: unix_time(),
            prompt_tokens,
            blocks: Vec::new(),
            logprobs: Vec::new(),
            tokenizer: app.tokenizer.clone(),
        };
        let progress = Some(Progress { cached: 0, read: 0, total: prompt_tokens });
        let run = Run { app: Arc::clone(app), generation, progress, entry, charge: Arc::clone(charge), _lease: lease };
        Ok((streamed, Exchange { protocol, reply, run, includes_stop }))
    });
    match submitted.await {
        Ok((true, exchange)) => exchange.stream(),
        Ok((false, exchange)) => exchange.collect().await,
        Err(error) => error.response(P::DIALECT),
    }
}

/// A generation, with the accounts that are kept of it.
struct Run {
    app: Arc<App>,
    generation: Generation,
    /// How far the prompt has been read, until the reply has finished.
    progress: Option<Progress>,
    entry: Arc<Entry>,
    charge: Arc<Charge>,
    _lease: Lease,
}

impl Run {
    async fn next_event(&mut self) -> Result<Event> {
        let lost = || ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the engine dropped the request");
        let event = self.generation.next_async().await.ok_or_else(lost).and_then(|event| Ok(event?));
        let hold = |bytes| self.charge.set(self.charge.bytes() + bytes);
        match &event {
            Ok(Event::Reading(progress)) => self.progress = Some(*progress),
            Ok(Event::Logprobs(logprobs)) => hold(LOGPROB_BYTES * (1 + logprobs.top.len())),
            Ok(Event::Delta(Delta::Reasoning(text) | Delta::Text(text) | Delta::CallArguments(text))) => {
                hold(REPLY_COPIES * text.len());
            }
            Ok(Event::Finished(finish)) => {
                self.progress = None;
                self.app.metrics.record(finish);
                self.entry.finished(finish);
            }
            Ok(_) => {}
            Err(error) => self.entry.failed(error.failure()),
        }
        event
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if let Some(progress) = self.progress {
            self.entry.cut_short(progress, self.generation.tokens().len());
        }
    }
}

struct Exchange<P> {
    protocol: P,
    reply: Reply,
    run: Run,
    /// Whether the stop string that ends the answer is part of it.
    includes_stop: bool,
}

impl<P: Protocol> Exchange<P> {
    /// Adds an event to the reply, and to `frames` if it is streamed. Returns how the reply ended, once it has.
    fn advance(&mut self, event: Event, mut frames: Option<&mut String>) -> Option<Finish> {
        let mut report = |reply: &Reply, step: Step| {
            if let Some(frames) = &mut frames {
                write_events::<P>(frames, self.protocol.events(reply, step));
            }
        };
        if let (Event::Finished(Finish { reason: FinishReason::StopString(stop), .. }), true) =
            (&event, self.includes_stop)
        {
            self.reply.advance(Event::Delta(Delta::Text(stop.clone())), &mut report);
        }
        self.reply.advance(event, report)
    }

    fn stream(mut self) -> Response {
        let mut opening = String::new();
        write_events::<P>(&mut opening, self.protocol.events(&self.reply, Step::Start));
        let rest = stream::unfold(Some(self), |exchange| async {
            let mut exchange = exchange?;
            let (text, ended) = exchange.next_frames().await;
            Some((text, (!ended).then_some(exchange)))
        });
        let opening = stream::iter((!opening.is_empty()).then_some(opening));
        let body = Body::from_stream(opening.chain(rest).map(Ok::<_, Infallible>));
        // The last header keeps nginx from collecting the stream.
        let headers =
            [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
        (headers, body).into_response()
    }

    /// Waits for something to send, and adds whatever else is ready, so that a window's tokens share one write.
    async fn next_frames(&mut self) -> (String, bool) {
        let deadline = tokio::time::Instant::now() + self.run.app.options.heartbeat;
        let mut text = String::new();
        // A client that has fallen behind gets the backlog in pieces, each of which it must take in time.
        while text.len() < MAX_WRITE_BYTES {
            let event = if text.is_empty() {
                tokio::time::timeout_at(deadline, self.run.next_event()).await.ok()
            } else {
                self.run.next_event().now_or_never()
            };
            let ended = match event {
                Some(Ok(event)) => self.advance(event, Some(&mut text)).is_some(),
                Some(Err(error)) => {
                    write_events::<P>(&mut text, [self.protocol.failure(&self.reply, &error)]);
                    true
                }
                None if text.is_empty() => {
                    text += ": heartbeat\n\n";
                    write_events::<P>(&mut text, self.protocol.events(&self.reply, Step::Heartbeat));
                    return (text, false);
                }
                None => return (text, false),
            };
            if ended {
                return (text + if P::NAMES_EVENTS { "" } else { "data: [DONE]\n\n" }, true);
            }
        }
        (text, false)
    }

    /// A quick reply gets its own status. A slow one gets a 200, and white space to keep its connection alive.
    async fn collect(mut self) -> Response {
        match self.whole_within_heartbeat().await {
            Some(Ok(whole)) => return axum::Json(whole).into_response(),
            Some(Err(error)) => return error.response(P::DIALECT),
            None => {}
        }
        let rest = stream::unfold(Some(self), |exchange| async {
            let mut exchange = exchange?;
            Some(match exchange.whole_within_heartbeat().await {
                None => (Ok("\n".into()), Some(exchange)),
                Some(Ok(whole)) => (Ok(whole.to_string()), None),
                // The status has gone out, so only a broken transfer can still tell the client of the failure.
                Some(Err(error)) => (Err(error.body(P::DIALECT).to_string()), None),
            })
        });
        let body = Body::from_stream(stream::iter([Ok(String::from("\n"))]).chain(rest));
        ([(header::CONTENT_TYPE, "application/json")], body).into_response()
    }

    async fn whole_within_heartbeat(&mut self) -> Option<Result<Value>> {
        let heartbeat = self.run.app.options.heartbeat;
        let whole = async {
            loop {
                let event = self.run.next_event().await?;
                if let Some(finish) = self.advance(event, None) {
                    return Ok(self.protocol.whole(&self.reply, &finish));
                }
            }
        };
        tokio::time::timeout(heartbeat, whole).await.ok()
    }
}

fn write_events<P: Protocol>(text: &mut String, events: impl IntoIterator<Item = Value>) {
    for event in events {
        if let Some(name) = event["type"].as_str().filter(|_| P::NAMES_EVENTS) {
            writeln!(text, "event: {name}").ok();
        }
        writeln!(text, "data: {event}\n").ok();
    }
}
