//! The routes that describe the model and the server's state.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::app::App;
use crate::error::{ApiError, Dialect};
use crate::metrics;

pub(super) async fn health(State(app): State<Arc<App>>) -> Response {
    match app.slot.fault() {
        None => Json(json!({"status": "ok", "loaded": app.slot.peek(|_| ()).is_some()})).into_response(),
        Some(_) => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the device has failed").response(Dialect::OpenAi),
    }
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

pub(super) async fn props(State(app): State<Arc<App>>) -> Json<Value> {
    let (bos, eos) = app.tokenizer.end_texts();
    Json(json!({
        "model_alias": app.name,
        "default_generation_settings": {"n_ctx": app.context},
        "chat_template": app.template.as_ref().map_or("", |template| template.source()),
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
    let page = app.slot.peek(|engine| app.metrics.scrape(Some(engine))).unwrap_or_else(|| app.metrics.scrape(None));
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], page).into_response()
}
