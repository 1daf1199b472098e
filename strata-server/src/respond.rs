//! Runs a request's generations for any protocol, and sends them as server-sent events or as one JSON document.
//!
//! The response owns the generations. When a client hangs up the response is dropped, and that cancels its work.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Extension, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::future::select_all;
use futures_util::{FutureExt, StreamExt, TryFutureExt, stream};
use serde_json::{Value, json};
use strata_model::Delta;
use strata_runtime::{EngineOptions, Event, Finish, FinishReason, Generation, Progress, Usage};

use crate::app::{App, unix_time};
use crate::body::{Incoming, with_body};
use crate::budget::{Charge, grammar_bytes};
use crate::error::{ApiError, Dialect, Result};
use crate::field::Field;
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

    /// The request's prompts after the first, if it has a list of them.
    fn more_prompts(&self, _: &Incoming, _: &strata_runtime::Request) -> Result<Vec<(Self, strata_runtime::Request)>> {
        Ok(Vec::new())
    }

    /// The state of one more reply to the same prompt, if responses have a list of `choices`.
    fn another_choice(&self) -> Option<Self> {
        None
    }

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
    let submitted = with_body(&app, request, move |incoming| {
        let Incoming { app, body, charge } = incoming;
        let streamed = body.at("stream").or_default()?;
        let model = body.at("model").optional()?.filter(|name: &String| !name.is_empty());
        let includes_stop = body.at("include_stop_str_in_output").or_default()?;
        let (protocol, request, lease) = prepare::<P>(incoming)?;
        let more = protocol.more_prompts(incoming, &request)?;
        let replies = replies_to_each(body, &protocol, 1 + more.len(), lease.engine().options())?;
        let (id, model, created) = (unique_id(), model.unwrap_or_else(|| app.name.clone()), unix_time());
        // The body and the template's variables go now, and the conversation stays for the prefix cache.
        let (mut choices, mut held) = (Vec::new(), charge.bytes() / 2);
        for (protocol, request) in [(protocol, request)].into_iter().chain(more) {
            let is_scored = request.prompt_logprobs.is_some();
            let grammar = grammar_bytes(&request);
            charge.grow(grammar)?;
            held += grammar;
            let _turn = app.turn_to_tokenise(text_bytes(&request.input))?;
            let generations = lease.engine().submit_many(request, replies)?;
            let others = Vec::from_iter((1..replies).filter_map(|_| protocol.another_choice()));
            for (index, (protocol, generation)) in [protocol].into_iter().chain(others).zip(generations).enumerate() {
                let prompt_tokens = generation.prompt_tokens();
                held += REQUEST_BYTES + PROMPT_TOKEN_BYTES * prompt_tokens;
                let reply = Reply {
                    id: id.clone(),
                    model: model.clone(),
                    created,
                    prompt_tokens,
                    blocks: Vec::new(),
                    logprobs: Vec::new(),
                    prompt_logprobs: is_scored.then(Vec::new),
                    tokenizer: app.tokenizer.clone(),
                };
                let progress = Some(Progress { cached: 0, read: 0, total: prompt_tokens });
                let run = Run {
                    app: Arc::clone(app),
                    generation,
                    progress,
                    entry: entry.clone(),
                    charge: Arc::clone(charge),
                };
                choices.push(Choice { protocol, reply, run, is_repeat: index > 0, waits: index > 0, finish: None });
            }
            charge.grow(held.saturating_sub(charge.bytes()))?;
        }
        charge.set(held);
        Ok((streamed, Exchange { choices, includes_stop, _lease: lease }))
    });
    match submitted.await {
        Ok((true, exchange)) => exchange.stream(),
        Ok((false, exchange)) => exchange.collect().await,
        Err(error) => error.response(P::DIALECT),
    }
}

/// How many replies each of a request's prompts gets.
fn replies_to_each(body: &Field, protocol: &impl Protocol, prompts: usize, engine: &EngineOptions) -> Result<usize> {
    let (field, places) = (body.any_of(&["n", "n_cmpl"]), engine.parallel.saturating_add(engine.max_queue));
    match field.optional::<usize>()?.unwrap_or(1) {
        2.. if protocol.another_choice().is_none() => Err(field.error("this API has one reply to each request")),
        replies if (1..=places).contains(&replies.saturating_mul(prompts)) => Ok(replies),
        _ => Err(field.or(body.at("prompt")).error(format!("a request may ask for 1 to {places} replies in all"))),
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
}

impl Run {
    async fn next_event(&mut self) -> Result<Event> {
        let lost = || ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the engine dropped the request");
        let event = self.generation.next_async().await.ok_or_else(lost).and_then(|event| Ok(event?));
        let hold = |bytes| self.charge.set(self.charge.bytes() + bytes);
        match &event {
            Ok(Event::Reading(progress)) => self.progress = Some(*progress),
            Ok(Event::Logprobs(logprobs)) => hold(LOGPROB_BYTES * (1 + logprobs.top.len())),
            Ok(Event::PromptLogprobs(all)) => hold(all.iter().map(|one| LOGPROB_BYTES * (1 + one.top.len()) / 4).sum()),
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

/// One reply of a response.
struct Choice<P> {
    protocol: P,
    reply: Reply,
    run: Run,
    /// Whether the choice before it has the same prompt.
    is_repeat: bool,
    /// Whether that prompt is still being read, so that its log probabilities are not all known.
    waits: bool,
    finish: Option<Finish>,
}

struct Exchange<P> {
    choices: Vec<Choice<P>>,
    /// Whether the stop string that ends the answer is part of it.
    includes_stop: bool,
    _lease: Lease,
}

impl<P: Protocol> Exchange<P> {
    /// The next event of any choice, and that choice's index.
    async fn next_event(&mut self) -> Result<(usize, Event)> {
        let open = self.choices.iter_mut().enumerate().filter(|(_, choice)| choice.finish.is_none() && !choice.waits);
        let events = open.map(|(index, choice)| choice.run.next_event().map_ok(move |event| (index, event)).boxed());
        select_all(Vec::from_iter(events)).await.0
    }

    /// Adds an event to its reply, and to `frames` if it is streamed. Says whether all replies have ended.
    fn advance(&mut self, (index, mut event): (usize, Event), mut frames: Option<&mut String>) -> bool {
        let (choice, later) = self.choices[index..].split_first_mut().expect("the event is this choice's");
        if !matches!(event, Event::Reading(_) | Event::PromptLogprobs(_)) {
            for repeat in later.iter_mut().take_while(|later| later.waits) {
                repeat.reply.prompt_logprobs.clone_from(&choice.reply.prompt_logprobs);
                let charge = &repeat.run.charge;
                charge.set(charge.bytes() + LOGPROB_BYTES * repeat.reply.prompt_logprobs.as_ref().map_or(0, Vec::len));
                repeat.waits = false;
            }
        }
        if let Event::Finished(finish) = &mut event {
            choice.finish = Some(finish.clone());
            finish.usage = self.usage();
        }
        let has_ended = self.choices.iter().all(|choice| choice.finish.is_some());
        let Choice { protocol, reply, .. } = &mut self.choices[index];
        let mut report = |reply: &Reply, step: Step| {
            if let Some(frames) = &mut frames {
                // The usage is that of all choices, so it follows only the last.
                let is_due = |event: &Value| has_ended || event["choices"] != json!([]);
                let events = protocol.events(reply, step).into_iter().filter(is_due);
                write_events::<P>(frames, events.map(|event| numbered(event, index)));
            }
        };
        if let (Event::Finished(Finish { reason: FinishReason::StopString(stop), .. }), true) =
            (&event, self.includes_stop)
        {
            reply.advance(Event::Delta(Delta::Text(stop.clone())), &mut report);
        }
        reply.advance(event, report);
        has_ended
    }

    /// The sum over the choices that have ended, in which each prompt counts once.
    fn usage(&self) -> Usage {
        let mut sum = Usage::default();
        for choice in &self.choices {
            let usage = choice.finish.as_ref().map(|finish| finish.usage).unwrap_or_default();
            if !choice.is_repeat {
                sum.prompt_tokens += usage.prompt_tokens;
                sum.cached_tokens += usage.cached_tokens;
            }
            sum.output_tokens += usage.output_tokens;
            sum.reasoning_tokens += usage.reasoning_tokens;
            sum.drafts_offered += usage.drafts_offered;
            sum.drafts_accepted += usage.drafts_accepted;
        }
        sum
    }

    fn whole(&mut self) -> Value {
        let usage = self.usage();
        let each = self.choices.iter_mut().enumerate().filter_map(|(index, choice)| {
            let finish = Finish { usage, ..choice.finish.clone()? };
            Some(numbered(choice.protocol.whole(&choice.reply, &finish), index))
        });
        let join = |mut whole: Value, mut next: Value| {
            if let Some(choices) = whole["choices"].as_array_mut() {
                choices.push(next["choices"][0].take());
            }
            whole
        };
        each.reduce(join).unwrap_or_default()
    }

    /// The events of a step that concerns the whole response.
    fn announce(&mut self, step: Step) -> Vec<Value> {
        let Choice { protocol, reply, .. } = &mut self.choices[0];
        protocol.events(reply, step)
    }

    fn heartbeat(&self) -> Duration {
        self.choices[0].run.app.options.heartbeat
    }

    fn stream(mut self) -> Response {
        let mut opening = String::new();
        write_events::<P>(&mut opening, self.announce(Step::Start));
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
        let deadline = tokio::time::Instant::now() + self.heartbeat();
        let mut text = String::new();
        // A client that has fallen behind gets the backlog in pieces, each of which it must take in time.
        while text.len() < MAX_WRITE_BYTES {
            let event = if text.is_empty() {
                tokio::time::timeout_at(deadline, self.next_event()).await.ok()
            } else {
                self.next_event().now_or_never()
            };
            let ended = match event {
                Some(Ok(event)) => self.advance(event, Some(&mut text)),
                Some(Err(error)) => {
                    let Choice { protocol, reply, .. } = &mut self.choices[0];
                    write_events::<P>(&mut text, [protocol.failure(reply, &error)]);
                    true
                }
                None if text.is_empty() => {
                    text += ": heartbeat\n\n";
                    write_events::<P>(&mut text, self.announce(Step::Heartbeat));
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
        let heartbeat = self.heartbeat();
        let whole = async {
            loop {
                let event = self.next_event().await?;
                if self.advance(event, None) {
                    return Ok(self.whole());
                }
            }
        };
        tokio::time::timeout(heartbeat, whole).await.ok()
    }
}

/// A response or a chunk whose one choice, if it has any, is the `index`th.
fn numbered(mut value: Value, index: usize) -> Value {
    if let Some(own) = value.pointer_mut("/choices/0/index") {
        *own = index.into();
    }
    value
}

fn write_events<P: Protocol>(text: &mut String, events: impl IntoIterator<Item = Value>) {
    for event in events {
        if let Some(name) = event["type"].as_str().filter(|_| P::NAMES_EVENTS) {
            writeln!(text, "event: {name}").ok();
        }
        writeln!(text, "data: {event}\n").ok();
    }
}
