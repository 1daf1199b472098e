//! The routes, and the small ones' handlers. Each protocol that generates has a file of its own.

mod chat;
mod completions;
mod history;
mod messages;
mod openai;
mod responses;
mod settings;
mod toolbox;

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use strata_model::Chat;
use strata_runtime::{Error, Input};

use crate::body::{Field, with_body};
use crate::error::{ApiError, Dialect, Result};
use crate::metrics;
use crate::respond::{Protocol, generate};
use crate::server::App;
use crate::slot::Lease;

/// An average over a whole prompt. Prose and code have three to five.
const MOST_BYTES_PER_TOKEN: usize = 16;
const ALWAYS_TOKENISED_BYTES: usize = 4 << 20;

/// The routes that need the key, if there is one.
pub(crate) fn routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/chat/completions", post(generate::<chat::ChatCompletions>))
        .route("/v1/completions", post(generate::<completions::Completions>))
        .route("/v1/responses", post(generate::<responses::Responses>))
        .route("/v1/messages", post(generate::<messages::Messages>))
        .route("/v1/messages/count_tokens", post_json(count_tokens::<messages::Messages>))
        .route("/v1/responses/input_tokens", post_json(count_tokens::<responses::Responses>))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/tokenize", post_json(tokenize))
        .route("/detokenize", post_json(detokenize))
        .route("/props", get(props))
        .route("/metrics", get(scrape))
        .method_not_allowed_fallback(async |uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes another method").response(Dialect::of(&uri))
        })
}

pub(crate) async fn health(State(app): State<Arc<App>>) -> Response {
    match app.slot.fault() {
        None => Json(json!({"status": "ok", "loaded": app.slot.peek(|_| ()).is_some()})).into_response(),
        Some(_) => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the device has failed").response(Dialect::OpenAi),
    }
}

pub(crate) async fn not_found(uri: Uri) -> Response {
    let reason = format!(
        "there is nothing at {}: OpenAI clients take a base URL that ends in /v1, and Anthropic clients one that does not",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, reason).response(Dialect::of(&uri))
}

pub(crate) fn lease(app: &App) -> Result<Lease> {
    app.slot.lease().map_err(|error| {
        tracing::warn!("the model could not be loaded again: {error}");
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, format!("the model could not be loaded again: {error}"))
    })
}

/// Refuses text far beyond the context before it is tokenised, which for 30 MB can take seconds and gigabytes.
pub(crate) fn check_size(app: &App, input: &Input) -> Result<()> {
    let bytes = match input {
        Input::Chat(chat) => chat_bytes(chat),
        Input::Text(text) => text.len(),
        Input::Tokens(_) => 0,
    };
    let least_tokens = bytes / MOST_BYTES_PER_TOKEN;
    if least_tokens > app.context && bytes > ALWAYS_TOKENISED_BYTES {
        return Err(Error::ContextOverflow { prompt: least_tokens, context: app.context }.into());
    }
    Ok(())
}

fn chat_bytes(chat: &Chat) -> usize {
    let calls = chat.messages.iter().flat_map(|message| &message.calls);
    let calls = calls.map(|call| call.name.len() + json!(call.arguments).to_string().len());
    let tools = chat.tools.iter().map(|tool| tool.description.len() + tool.parameters.to_string().len());
    let texts = chat.messages.iter().map(|message| message.text().len() + message.reasoning.len());
    texts.chain(calls).chain(tools).sum()
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

fn post_json(answer: fn(&App, Field) -> Result<Value>) -> MethodRouter<Arc<App>> {
    post(async move |State(app): State<Arc<App>>, request: Request| {
        let dialect = Dialect::of(request.uri());
        with_body(&app, request, answer).await.map(Json).map_err(|error| error.response(dialect))
    })
}

fn count_tokens<P: Protocol>(app: &App, body: Field) -> Result<Value> {
    let (_, request) = P::read(&body)?;
    check_size(app, &request.input)?;
    let mut count = json!({"input_tokens": lease(app)?.engine().count_tokens(&request.input)?});
    if P::DIALECT == Dialect::OpenAi {
        count["object"] = "response.input_tokens".into();
    }
    Ok(count)
}

/// Takes llama.cpp's `content`, or vLLM's `prompt` or `messages`.
fn tokenize(app: &App, body: Field) -> Result<Value> {
    let tokens = if body.at("messages").value.is_null() {
        let text: &str = body.at("content").or(body.at("prompt")).required()?;
        check_size(app, &Input::Text(text.into()))?;
        let with_bos = body.at("add_special").or(body.at("add_special_tokens")).or_default()?;
        let tokens = match body.at("parse_special").optional()? {
            Some(false) => app.tokenizer.encode_plain(text),
            _ => app.tokenizer.encode(text),
        };
        app.tokenizer.bos().filter(|_| with_bos).into_iter().chain(tokens).collect()
    } else {
        let template = app.template.as_ref().ok_or_else(|| ApiError::invalid("this model has no chat template"))?;
        let (chat, ..) = chat::read_chat(&body)?;
        check_size(app, &chat.clone().into())?;
        template.prompt(&app.tokenizer, &chat).map_err(ApiError::invalid)?.tokens
    };
    Ok(json!({"count": tokens.len(), "max_model_len": app.context, "tokens": tokens}))
}

fn detokenize(app: &App, body: Field) -> Result<Value> {
    let field = body.at("tokens");
    let tokens: Vec<u32> = field.required()?;
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= app.tokenizer.len()) {
        return Err(field.error(format!("{token} is out of range: this model's ids are below {}", app.tokenizer.len())));
    }
    let text = app.tokenizer.decode(&tokens);
    Ok(json!({"content": text, "prompt": text}))
}

/// OpenAI and Anthropic share the path, so an entry has the fields of both.
fn model_entry(app: &App, name: &str) -> Value {
    json!({
        "id": name, "object": "model", "created": app.started, "owned_by": "strata", "max_model_len": app.context,
        "type": "model", "display_name": app.name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active",
        "max_input_tokens": app.context,
    })
}

async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    let data = [model_entry(&app, &app.name)];
    Json(json!({"object": "list", "data": data, "has_more": false, "first_id": app.name, "last_id": app.name}))
}

async fn model(State(app): State<Arc<App>>, Path(name): Path<String>) -> Json<Value> {
    Json(model_entry(&app, &name))
}

async fn props(State(app): State<Arc<App>>) -> Json<Value> {
    let (bos, eos) = app.tokenizer.end_texts();
    Json(json!({
        "model_alias": app.name,
        "default_generation_settings": {"n_ctx": app.context},
        "chat_template": app.template.as_ref().map_or("", |template| template.source()),
        "modalities": {"vision": app.has_vision, "audio": false},
        "bos_token": bos,
        "eos_token": eos,
        "build_info": concat!("strata ", env!("CARGO_PKG_VERSION")),
        "is_sleeping": app.slot.peek(|_| ()).is_none(),
    }))
}

async fn scrape(State(app): State<Arc<App>>) -> Response {
    let page = app.slot.peek(|engine| app.metrics.scrape(Some(engine))).unwrap_or_else(|| app.metrics.scrape(None));
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], page).into_response()
}
