//! Runs one generation for any protocol, and sends it as server-sent events or as one JSON document.
//!
//! The response owns the generation. When a client hangs up the response is dropped, and that cancels its work.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use serde_json::Value;
use strata_runtime::{Event, Finish, Generation};

use crate::app::{App, unix_time};
use crate::body::{Field, with_body};
use crate::error::{ApiError, Dialect, Result};
use crate::reply::{Reply, Step, unique_id};
use crate::slot::Lease;

/// A wire format. A value of it is the state of one response.
pub(crate) trait Protocol: Sized + Send + 'static {
    const DIALECT: Dialect;
    /// Whether events are named after their `type`. A stream of unnamed events ends with `[DONE]`.
    const NAMES_EVENTS: bool;

    /// Translates a request's body.
    fn read(body: &Field) -> Result<(Self, strata_runtime::Request)>;

    /// The events that stream a step.
    fn events(&mut self, reply: &Reply, step: Step) -> Vec<Value>;

    /// The event that ends a stream which has failed.
    fn failure(&mut self, _reply: &Reply, error: &ApiError) -> Value {
        error.body(Self::DIALECT)
    }

    /// The response that is not streamed.
    fn whole(&self, reply: &Reply, finish: &Finish) -> Value;
}

pub(crate) async fn generate<P: Protocol>(State(app): State<Arc<App>>, request: Request) -> Response {
    let shared = app.clone();
    let submitted = with_body(&app, request, |app, body| {
        let (protocol, request) = P::read(&body)?;
        app.check_size(&request.input)?;
        let streamed = body.at("stream").or_default()?;
        let model = body.at("model").optional()?.unwrap_or_else(|| app.name.clone());
        let lease = app.lease()?;
        let generation = lease.engine().submit(request)?;
        let reply = Reply {
            id: unique_id(),
            model,
            created: unix_time(),
            prompt_tokens: generation.prompt_tokens(),
            blocks: Vec::new(),
            logprobs: Vec::new(),
            tokenizer: app.tokenizer.clone(),
        };
        Ok((streamed, Exchange { app: shared, protocol, reply, generation, _lease: lease }))
    });
    match submitted.await {
        Ok((true, exchange)) => exchange.stream(),
        Ok((false, exchange)) => exchange.collect().await,
        Err(error) => error.response(P::DIALECT),
    }
}

struct Exchange<P> {
    app: Arc<App>,
    protocol: P,
    reply: Reply,
    generation: Generation,
    _lease: Lease,
}

impl<P: Protocol> Exchange<P> {
    async fn next_event(&mut self) -> Result<Event> {
        let lost = || ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the engine dropped the request");
        let event = self.generation.next_async().await.ok_or_else(lost)??;
        if let Event::Finished(finish) = &event {
            self.app.metrics.record(finish);
        }
        Ok(event)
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
        let deadline = tokio::time::Instant::now() + self.app.heartbeat;
        let mut text = String::new();
        loop {
            let event = if text.is_empty() {
                tokio::time::timeout_at(deadline, self.next_event()).await.ok()
            } else {
                self.next_event().now_or_never()
            };
            let ended = match event {
                Some(Ok(event)) => {
                    let report =
                        |reply: &Reply, step: Step| write_events::<P>(&mut text, self.protocol.events(reply, step));
                    self.reply.advance(event, report).is_some()
                }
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
        let heartbeat = self.app.heartbeat;
        let whole = async {
            loop {
                let event = self.next_event().await?;
                if let Some(finish) = self.reply.advance(event, |_, _| ()) {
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
