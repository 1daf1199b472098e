//! Every route, and the guards before it. Each protocol that generates has a file of its own.

mod chat;
mod completions;
mod content;
mod history;
mod messages;
mod openai;
mod responses;
mod settings;
mod status;
mod thinking;
mod tokens;
mod toolbox;
mod typed_tools;
mod unsupported;

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{StatusCode, Uri, header};
use axum::middleware::{from_fn_with_state, map_request, map_response_with_state};
use axum::routing::{MethodRouter, get, post};
use serde_json::Value;

pub(crate) use self::status::template_caps;
use crate::app::App;
use crate::body::{Incoming, with_body};
use crate::error::{ApiError, Dialect, Result};
use crate::guard::{self, Guard};
use crate::respond::generate;
use crate::{budget, log, web};

/// The first words of the paths that lie under `/v1`, and of those that do not.
const VERSIONED: [&str; 5] = ["chat", "completions", "responses", "messages", "models"];
const UNVERSIONED: [&str; 5] = ["health", "props", "metrics", "tokenize", "detokenize"];

pub(crate) fn router(app: Arc<App>, guard: Arc<Guard>) -> Router {
    let routes = keyed_routes()
        .route_layer(from_fn_with_state(guard.clone(), guard::require_key))
        .route_layer(map_response_with_state(app.clone(), budget::count_unsent))
        .route("/health", get(status::health))
        .merge(web::routes())
        .route("/v1/responses/compact", post(unsupported::route))
        .fallback(unsupported::route)
        .with_state(app.clone())
        .layer(guard.cors())
        .layer(from_fn_with_state(guard, guard::require_own_site))
        .layer(from_fn_with_state(app, log::record));
    // A router's own layers run after it has chosen a route.
    Router::new().fallback_service(routes).layer(map_request(respell_path))
}

/// Clients differ on whether a base URL ends in `/v1` or in a slash, so any number of either is taken.
async fn respell_path(mut request: Request) -> Request {
    let words = request.uri().path().split('/').filter(|word| !word.is_empty()).skip_while(|&word| word == "v1");
    let words: Vec<_> = words.collect();
    let prefix = match words.first() {
        Some(first) if VERSIONED.contains(first) => "/v1/",
        Some(first) if UNVERSIONED.contains(first) => "/",
        _ => return request,
    };
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    if let Ok(uri) = format!("{prefix}{}{query}", words.join("/")).parse() {
        *request.uri_mut() = uri;
    }
    request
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
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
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

fn post_json(answer: fn(&Incoming) -> Result<Value>) -> MethodRouter<Arc<App>> {
    post(async move |State(app): State<Arc<App>>, request: Request| {
        let dialect = Dialect::of(request.uri());
        let text = with_body(&app, request, move |incoming| Ok(answer(incoming)?.to_string())).await;
        text.map(|text| ([(header::CONTENT_TYPE, "application/json")], text)).map_err(|error| error.response(dialect))
    })
}
