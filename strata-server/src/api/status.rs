//! The routes that describe the model and the server's state.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use strata_model::grammar::CallFormat;
use strata_model::{Chat, ChatTemplate, Message, Role};
use strata_runtime::Engine;

use super::thinking::Thinking;
use crate::app::App;
use crate::error::{ApiError, Dialect};
use crate::metrics;

pub(super) async fn health(State(app): State<Arc<App>>) -> Response {
    let stalled = app.stalled_for();
    let problem = match app.slot.fault() {
        Some(_) => "the engine has stopped, and the log says why".into(),
        None if stalled > app.options.stall_timeout => format!("work has not advanced for {} s", stalled.as_secs()),
        None => return Json(json!({"status": "ok", "loaded": app.slot.peek(|_| ()).is_some()})).into_response(),
    };
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, problem).response(Dialect::OpenAi)
}

/// OpenAI and Anthropic share the path, so an entry has the fields of both.
fn model_entry(app: &App, name: &str) -> Value {
    json!({
        "id": name, "object": "model", "created": app.started, "owned_by": "strata", "max_model_len": app.context,
        "type": "model", "display_name": app.name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active",
        "max_input_tokens": app.context,
    })
}

pub(super) async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    let data = [model_entry(&app, &app.name)];
    Json(json!({"object": "list", "data": data, "has_more": false, "first_id": app.name, "last_id": app.name}))
}

pub(super) async fn model(State(app): State<Arc<App>>, Path(name): Path<String>) -> Json<Value> {
    Json(model_entry(&app, &name))
}

/// What the template can render, under llama.cpp's names. Zed offers tools only where these say so.
pub(crate) fn template_caps(engine: &Engine, template: Option<&ChatTemplate>) -> Value {
    let user = || Message::new(Role::User, "a");
    let length = |messages| engine.count_tokens(&Chat { messages, ..Chat::default() }.into()).ok();
    let plain = length(vec![user()]);
    let takes_tools = template.is_some_and(|template| CallFormat::of(template, engine.tokenizer()).is_ok());
    let with_system = |text: &str| length(vec![Message::new(Role::System, text), user()]);
    let with_thought = |reasoning: &str| {
        let answer = Message { reasoning: reasoning.into(), ..Message::new(Role::Assistant, "a") };
        length(vec![user(), answer, user()])
    };
    json!({
        "supports_string_content": plain.is_some(),
        "supports_typed_content": plain.is_some(),
        "supports_tools": takes_tools,
        "supports_tool_calls": takes_tools,
        "supports_parallel_tool_calls": takes_tools,
        "supports_object_arguments": takes_tools,
        "supports_system_role": with_system("a b c d") > with_system("a"),
        "supports_preserve_reasoning": with_thought("a b c d") > with_thought("a"),
        "supports_reasoning_effort": template.is_some_and(|template| !template.efforts().is_empty()),
    })
}

pub(super) async fn props(State(app): State<Arc<App>>) -> Json<Value> {
    let (bos, eos) = app.tokenizer.end_texts();
    let thinks = Thinking::of_server(&app.options.defaults).is_on;
    Json(json!({
        "model_alias": app.name,
        "default_generation_settings": {"n_ctx": app.context, "enable_thinking": thinks},
        "chat_template": app.template.as_ref().map_or("", |template| template.source()),
        "chat_template_caps": app.template_caps,
        "modalities": {"vision": app.has_vision, "audio": false},
        "max_picture_pixels": app.max_picture_pixels,
        "reasoning_efforts": app.template.as_ref().map(|template| template.efforts()).unwrap_or_default(),
        "bos_token": bos,
        "eos_token": eos,
        "build_info": concat!("strata ", env!("CARGO_PKG_VERSION")),
        "is_sleeping": app.slot.peek(|_| ()).is_none(),
    }))
}

pub(super) async fn scrape(State(app): State<Arc<App>>) -> Response {
    let page = app
        .slot
        .peek(|engine| app.metrics.scrape(&app, Some(engine)))
        .unwrap_or_else(|| app.metrics.scrape(&app, None));
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], page).into_response()
}
