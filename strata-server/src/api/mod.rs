//! Every route, and the guards before it. Each protocol that generates has a file of its own.

mod chat;
mod completions;
mod history;
mod messages;
mod openai;
mod responses;
mod settings;
mod status;
mod tokens;
mod toolbox;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::response::Response;
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde_json::Value;

use crate::app::App;
use crate::body::{Field, with_body};
use crate::error::{ApiError, Dialect, Result};
use crate::guard::{self, Guard};
use crate::respond::generate;
use crate::web;

pub(crate) fn router(app: Arc<App>, guard: Arc<Guard>) -> Router {
    keyed_routes()
        .route_layer(from_fn_with_state(guard.clone(), guard::require_key))
        .route("/health", get(status::health))
        .merge(web::routes())
        .fallback(not_found)
        .with_state(app)
        .layer(guard.cors())
        .layer(from_fn_with_state(guard, guard::require_own_site))
}

/// The routes that need the key, if there is one.
fn keyed_routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/chat/completions", post(generate::<chat::ChatCompletions>))
        .route("/v1/completions", post(generate::<completions::Completions>))
        .route("/v1/responses", post(generate::<responses::Responses>))
        .route("/v1/messages", post(generate::<messages::Messages>))
        .route("/v1/messages/count_tokens", post_json(tokens::count::<messages::Messages>))
        .route("/v1/responses/input_tokens", post_json(tokens::count::<responses::Responses>))
        .route("/v1/models", get(status::models))
        .route("/v1/models/{*name}", get(status::model))
        .route("/tokenize", post_json(tokens::tokenize))
        .route("/detokenize", post_json(tokens::detokenize))
        .route("/props", get(status::props))
        .route("/metrics", get(status::scrape))
        .method_not_allowed_fallback(async |uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "this path takes another method").response(Dialect::of(&uri))
        })
}

async fn not_found(uri: Uri) -> Response {
    let reason = format!(
        "there is nothing at {}: OpenAI clients take a base URL that ends in /v1, \
         and Anthropic clients one that does not",
        uri.path()
    );
    ApiError::new(StatusCode::NOT_FOUND, reason).response(Dialect::of(&uri))
}

fn post_json(answer: fn(&App, Field) -> Result<Value>) -> MethodRouter<Arc<App>> {
    post(async move |State(app): State<Arc<App>>, request: Request| {
        let dialect = Dialect::of(request.uri());
        with_body(&app, request, answer).await.map(Json).map_err(|error| error.response(dialect))
    })
}
